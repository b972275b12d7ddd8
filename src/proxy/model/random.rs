//! Draws from the thread's generator, which the seed has set.

pub fn one_in(odds: u32) -> bool {
    fastrand::u32(..odds) == 0
}

pub fn pick<T, const N: usize>(choices: [T; N]) -> T {
    fastrand::choice(choices).unwrap()
}
