//! No header or presigned URL panics the verifier, or passes without the secret.
#![no_main]

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use nearside_fuzz::head;
use nearside_fuzz::s3::sigv4::{Claim, Secret, presigned_query};

/// The fuzzer sees compared values, so a secret that stayed the same would give its signatures away.
static RUN: AtomicU64 = AtomicU64::new(0);

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let Some(head) = head(text) else { return };
    let Ok(presigned) = presigned_query(&head) else { return };
    // 20250101T000000Z, as in the seeds.
    let now = UNIX_EPOCH + Duration::from_secs(1_735_689_600);
    if let Ok(Some(claim)) = Claim::of(&head, presigned.as_ref(), now) {
        let secret = Secret::new(RUN.fetch_add(1, Ordering::Relaxed).to_string().into());
        assert!(secret.verify(&head, &claim).is_err());
    }
});
