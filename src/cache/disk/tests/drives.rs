//! Several drives in one tier.

use super::rig::*;
use crate::cache::disk::Disk;
use crate::cache::disk::injector::Condition;
use crate::s3::Name;

const TIER: u64 = 64 * MIB;

async fn open(rigs: &[&Rig]) -> Disk {
    let disk = open_all(rigs, TIER).await.unwrap().0;
    check(&disk);
    disk
}

#[tokio::test]
async fn drives_share_the_data_and_can_be_added_reordered_and_taken_out() {
    let [one, two, three] = [Rig::new(), Rig::new(), Rig::new()];
    let disk = open(&[&one, &two]).await;
    pass(&disk, 0..100).await;
    for key in 0..100 {
        disk.put_record(key, content(key, 0..100));
    }
    disk.close().await;
    for (rigs, share) in [(vec![&three, &two, &one], 100), (vec![&two], 50)] {
        let disk = open(&rigs).await;
        assert_eq!((0..100).filter(|key| disk.has_record(*key)).count(), share);
        assert_eq!(pass(&disk, 0..100).await, share as f64 / 100.0);
        disk.close().await;
    }
    // Half of the blocks are on two drives now.
    let disk = open(&[&one, &two, &three]).await;
    for number in 0..100 {
        assert_eq!(disk.spans(id(number), 0..MIB), Vec::from_iter(Some(0..8 * KIB)));
        disk.put_record(number, content(number + 1, 0..100));
    }
    drain(&disk);
    for key in 0..100 {
        assert_eq!(disk.record(key).await, Some(content(key + 1, 0..100)));
    }
}

#[tokio::test]
async fn a_large_object_is_striped_and_the_limit_is_the_total() {
    let [one, two] = [Rig::new(), Rig::new()];
    let disk = open(&[&one, &two]).await;
    for block in 0..320 {
        disk.put_block(id(1), block * 256 * KIB, content(block, 0..256 * KIB));
        drain(&disk);
        if block == 63 {
            assert!([&one, &two].iter().all(|rig| rig.allocated(".data") / MIB == 8));
        }
    }
    assert!(
        [&one, &two]
            .iter()
            .all(|rig| (TIER * 7 / 16..=TIER / 2).contains(&rig.allocated("")))
    );
}

#[tokio::test]
async fn a_broken_drive_costs_its_share_once() {
    let [one, two] = [Rig::new(), Rig::new()];
    let disk = open(&[&one, &two]).await;
    pass(&disk, 0..100).await;
    two.injector.set(Condition::Broken);
    check(&disk);
    assert_eq!(pass(&disk, 0..100).await, 0.5);
    assert_eq!(pass(&disk, 0..100).await, 1.0);
    disk.close().await;
    assert_eq!(pass(&open(&[&two, &one]).await, 0..100).await, 1.0);
}

#[tokio::test]
async fn a_purge_holds_when_a_drive_that_missed_it_comes_back() {
    let [one, two] = [Rig::new(), Rig::new()];
    let names = ["b/gone/1", "b/kept"].map(|name| Name::parse(name).unwrap());
    let (disk, addresses) = open_all(&[&one, &two], TIER).await.unwrap();
    let before = names.each_ref().map(|name| addresses.name_key("s", name));
    disk.close().await;
    let (disk, addresses) = open_all(&[&two], TIER).await.unwrap();
    addresses.purge("b/gone/");
    disk.save().await.unwrap();
    disk.close().await;
    let (_disk, addresses) = open_all(&[&one, &two], TIER).await.unwrap();
    assert_ne!(addresses.name_key("s", &names[0]), before[0]);
    assert_eq!(addresses.name_key("s", &names[1]), before[1]);
}
