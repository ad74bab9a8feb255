//! The orders that compiled programs rely on, and the freedom that they need.

use crate::support::*;

#[test]
fn a_stream_passed_as_an_event_is_waited_for_even_once_destroyed() {
    succeeds(|| {
        let ([put, relay], [source, first, second]) = (kernels(), [true; 3].map(cell));
        let producer = mgpuStreamCreate();
        launch(put, producer, [source, 7, A_WHILE]);
        let consumers = [first, second].map(|copy| {
            let consumer = mgpuStreamCreate();
            mgpuStreamWaitEvent(consumer, producer);
            mgpuEventDestroy(producer);
            launch(relay, consumer, [copy, source, 0]);
            consumer
        });
        consumers.into_iter().for_each(mgpuEventSynchronize);
        assert_eq!([peek(first), peek(second)], [7, 7]);
    });
}

#[test]
fn a_drained_streams_handle_does_not_name_its_successor() {
    succeeds(|| {
        let ([put, relay], [flag, seen]) = (kernels(), [true; 2].map(cell));
        let old = mgpuStreamCreate();
        mgpuStreamDestroy(old);
        let new = mgpuStreamCreate();
        launch(relay, new, [seen, flag, TOO_LONG]);
        mgpuEventSynchronize(old);
        mgpuEventDestroy(old);
        launch(put, 0, [flag, 7, 0]);
        mgpuStreamSynchronize(new);
        assert_eq!(peek(seen), 7);
    });
}

#[test]
fn an_event_covers_the_work_before_its_record_and_no_more() {
    succeeds(|| {
        let ([put, relay], [source, flag, seen]) = (kernels(), [true; 3].map(cell));
        let (first, second, event) = (mgpuStreamCreate(), mgpuStreamCreate(), mgpuEventCreate());
        mgpuEventSynchronize(event);
        launch(put, first, [source, 7, A_WHILE]);
        mgpuEventRecord(event, first);
        launch(relay, first, [seen, flag, TOO_LONG]);
        mgpuStreamWaitEvent(second, event);
        mgpuEventDestroy(event);
        launch(relay, second, [flag, source, 0]);
        mgpuStreamSynchronize(first);
        assert_eq!(peek(seen), 7);
    });
}

#[test]
fn a_free_waits_for_every_stream() {
    succeeds(|| {
        let ([put, _], [freed, result]) = (kernels(), [false; 2].map(cell));
        let (worker, other) = (mgpuStreamCreate(), mgpuStreamCreate());
        launch(put, worker, [result, 7, A_WHILE]);
        launch(put, worker, [freed, 9, 0]);
        mgpuStreamDestroy(worker);
        mgpuMemFree(freed, other);
        let next_owner = cell(false);
        assert_eq!(download(result, 1, other), [7]);
        assert_eq!(download(next_owner, 1, other), [0]);
    });
}

#[test]
fn a_launch_follows_a_pageable_copy_on_another_stream() {
    succeeds(|| {
        let ([put, relay], [unrelated, seen]) = (kernels(), [true; 2].map(cell));
        let (copier, launcher) = (mgpuStreamCreate(), mgpuStreamCreate());
        let cases = [(1, false), (1 << 22, false), (1, true), (1 << 16, true)];
        for (value, (words, is_behind_a_kernel)) in (1..).zip(cases) {
            let (device, mut host) = (mgpuMemAlloc(4 * words as u64, 0, false), vec![value; words]);
            if is_behind_a_kernel {
                launch(put, copier, [unrelated, 1, A_WHILE]);
            }
            mgpuMemcpy(device, address(&mut host), 4 * words, copier);
            host.fill(0);
            launch(relay, launcher, [seen, device + 4 * (words - 1), 0]);
            mgpuStreamSynchronize(launcher);
            assert_eq!(peek(seen), value);
        }
    });
}

#[test]
fn a_launch_follows_the_oldest_of_many_waiting_copies() {
    succeeds(|| {
        let ([put, relay], seen, cells) = (kernels(), cell(true), [false; 100].map(cell));
        let (copier, launcher) = (mgpuStreamCreate(), mgpuStreamCreate());
        launch(put, copier, [seen, 0, A_WHILE]);
        cells.into_iter().for_each(|cell| mgpuMemcpy(cell, address(&mut [7u32]), 4, copier));
        launch(relay, launcher, [seen, cells[0], 0]);
        mgpuStreamSynchronize(launcher);
        assert_eq!(peek(seen), 7);
    });
}

#[test]
fn a_waiting_kernel_holds_back_no_other_stream() {
    let raise_by_launch = |put, flag, stream| launch(put, stream, [flag, 7, 0]);
    let raise_by_copy = |_, flag, stream| mgpuMemcpy(flag, address(&mut [7u32]), 4, stream);
    let raise_by_fill = |_, flag, stream| mgpuMemset32(flag, 7, 1, stream);
    for raise in [raise_by_launch, raise_by_copy, raise_by_fill] {
        succeeds(|| {
            let ([put, relay], [flag, seen, unrelated]) = (kernels(), [false; 3].map(cell));
            let waiter = mgpuStreamCreate();
            mgpuMemset32(flag, 0, 1, waiter);
            launch(relay, waiter, [seen, flag, TOO_LONG]);
            mgpuMemcpy(unrelated, address(&mut [1u32]), 4, waiter);
            mgpuStreamDestroy(waiter);
            std::thread::sleep(std::time::Duration::from_millis(50));
            raise(put, flag, mgpuStreamCreate());
            mgpuEventSynchronize(waiter);
            assert_eq!(download(seen, 1, 0), [7]);
        });
    }
}

#[test]
fn kernels_that_repeat_keep_their_own_arguments_and_do_not_block_the_host() {
    const ROUNDS: usize = 100;
    for stream_count in [1, 2] {
        succeeds(|| {
            let ([put, relay], flag) = (kernels(), cell(false));
            let (waiters, seen) = ([(); 2].map(|()| mgpuStreamCreate()), mgpuMemAlloc(4 * ROUNDS as u64, 0, false));
            mgpuMemset32(seen, 0, ROUNDS, 0);
            mgpuStreamSynchronize(0);
            for round in 0..ROUNDS {
                launch(relay, waiters[round % stream_count], [seen + 4 * round, flag, TOO_LONG]);
            }
            launch(put, 0, [flag, 7, 0]);
            waiters.into_iter().for_each(mgpuStreamSynchronize);
            assert_eq!(download(seen, ROUNDS, 0), [7; ROUNDS]);
        });
    }
}

#[test]
fn a_kernel_that_repeats_on_two_streams_can_wait_for_itself() {
    succeeds(|| {
        let ([_, relay], [seven, flag, seen]) = (kernels(), [false; 3].map(cell));
        let (waiter, raiser) = (mgpuStreamCreate(), mgpuStreamCreate());
        for _ in 0..40 {
            [(seven, 7), (flag, 0), (seen, 0)].into_iter().for_each(|(cell, value)| mgpuMemset32(cell, value, 1, 0));
            mgpuStreamSynchronize(0);
            launch(relay, waiter, [seen, flag, TOO_LONG]);
            launch(relay, raiser, [flag, seven, 0]);
            assert_eq!(download(seen, 1, waiter), [7]);
        }
    });
}

#[test]
fn threads_share_modules_and_hand_over_streams() {
    succeeds(|| {
        let module = load(KERNELS);
        let work = move |thread: usize| {
            for round in 0..50 {
                let (stream, [from, to]) = (mgpuStreamCreate(), [4; 2].map(|bytes| mgpuMemAlloc(bytes, 0, false)));
                let value = (1000 * thread + round) as u32;
                mgpuMemcpy(from, address(&mut [value]), 4, stream);
                launch(function(module, c"relay"), stream, [to, from, 0]);
                let finish = move || {
                    mgpuMemFree(from, 0);
                    mgpuStreamDestroy(stream);
                    download(to, 1, 0)
                };
                assert_eq!(std::thread::spawn(finish).join().unwrap(), [value]);
                mgpuMemFree(to, 0);
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|thread| _ = scope.spawn(move || work(thread))));
    });
}
