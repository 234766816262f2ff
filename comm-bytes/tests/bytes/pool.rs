//! Reuse, size classes and the cap of a pool.

use std::thread;

use comm_bytes::{Backing, Pool};

#[test]
fn memory_comes_back_with_its_last_part_and_serves_its_whole_class() {
    let pool = Pool::new(1 << 20);
    let mut first = pool.take(5000).unwrap();
    assert_eq!(first, [0; 5000]);
    let address = first.modify().unwrap().as_ptr();
    assert!(first.backing() == Backing::Pool && first.alignment() >= 4096);

    let (left, right) = first.split_at(10).unwrap();
    drop(left);
    assert_eq!(pool.kept(), 0);
    drop(right);
    assert_eq!(pool.kept(), 8192);

    let other_class = pool.take(4096).unwrap();
    assert_eq!((other_class.len(), pool.kept()), (4096, 8192));
    let same_class = pool.take(8192).unwrap();
    assert_eq!((same_class.read().unwrap().as_ptr(), pool.kept()), (address, 0));
}

#[test]
fn the_cap_holds_and_the_oldest_memory_makes_room() {
    let pool = Pool::new(20 << 10);
    drop([(); 10].map(|()| pool.take(4096).unwrap()));
    assert_eq!(pool.kept(), 20 << 10);
    drop(pool.take(16 << 10).unwrap());
    assert_eq!(pool.kept(), 20 << 10);
    let large = pool.take(16 << 10).unwrap();
    assert_eq!(pool.kept(), 4 << 10);

    drop(pool.take(17 << 10).unwrap());
    assert_eq!(pool.kept(), 4 << 10, "a class above the cap is never kept");
    pool.clear();
    assert_eq!(pool.kept(), 0);
    drop(pool);
    assert_eq!(large, [0; 16 << 10]);
    assert!(Pool::new(0).take(0).unwrap().is_empty());
}

#[test]
fn threads_never_get_the_same_memory() {
    let pool = Pool::new(32 << 10);
    thread::scope(|scope| {
        for mark in 1..=4u8 {
            let pool = &pool;
            scope.spawn(move || {
                for round in 0..300 {
                    let mut buffer = pool.take(round * 37).unwrap();
                    buffer.modify().unwrap().fill(mark);
                    thread::yield_now();
                    assert!(buffer == vec![mark; round * 37] && pool.kept() <= 32 << 10);
                }
            });
        }
    });
}
