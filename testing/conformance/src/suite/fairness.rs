//! Fair scheduling. `tests/devices.rs` also runs the suite with it on and no turn to give.

use ctxrt::Priority;

use crate::support::*;

cases! {
    busy_tenants_leave_half_of_the_work_queues_free[Cuda, SpinningKernel, Direct, OwnProcess],
    a_higher_priority_takes_a_turn_over[Cuda, SpinningKernel, Direct, OwnProcess],
    a_repeated_burst_stays_one_graph_when_turns_are_free[Cuda, SpinningKernel, Direct, OwnProcess],
    a_long_burst_gives_its_turn_up_once_turns_are_scarce[Cuda, SpinningKernel, Direct, OwnProcess],
    foreign_work_is_not_held_and_keeps_its_order[Cuda, SpinningKernel, Direct, OwnProcess],
    a_raw_handle_releases_what_was_held_before_the_setting_went_off[Cuda, SpinningKernel, Direct, OwnProcess],
    foreign_work_overtakes_nothing_that_other_streams_hold[Cuda, SpinningKernel, Direct, OwnProcess],
    a_wait_for_held_work_does_not_cover_later_work[Cuda, SpinningKernel, Direct, OwnProcess],
    a_flood_of_held_launches_waits_for_room[Cuda, SpinningKernel, Direct, OwnProcess],
    new_graphs_of_held_work_do_not_wait_for_neighbours[Cuda, SpinningKernel, Direct, OwnProcess],
    held_work_keeps_the_graphs_that_repeat_and_no_others[CudaStandIn, SpinningKernel, Direct, OwnProcess],
    room_for_graphs_that_was_refused_is_made_at_the_next_turning_on[CudaStandIn, Direct, OwnProcess],
    launches_whose_graph_is_refused_stay_held[CudaStandIn, SpinningKernel, Direct, OwnProcess],
    traces_that_start_and_stop_lose_no_held_launch[Cuda, SpinningKernel, Direct, OwnProcess],
}

const OUT_OF_MEMORY: i32 = 2;

/// A tenant with a kernel that runs until it is released, and a counter that later launches add to.
struct Busy {
    tenant: Tenant,
    counter: Buffer<u32>,
    hold: Hold,
    launches_before: u64,
}

impl Busy {
    /// Everything is loaded and allocated before the first kernel starts, which that could wait for.
    fn start_all(tenants: Vec<Tenant>) -> Outcome<Vec<Self>> {
        turn_on();
        let prepare = |tenant: &Tenant| -> Outcome<_> {
            tenant.hold()?.release();
            let counter = tenant.stream.zeros(1)?;
            tenant.update(&counter, 1, 0)?;
            tenant.stream.download(&counter)?;
            Ok(counter)
        };
        let counters = tenants.iter().map(prepare).collect::<Outcome<Vec<_>>>()?;
        let start = |(tenant, counter): (Tenant, _)| {
            let hold = tenant.hold()?;
            Ok(Self { launches_before: tenant.context.stats().launches, tenant, counter, hold })
        };
        tenants.into_iter().zip(counters).map(start).collect()
    }

    fn add(&self, count: u32) -> Outcome {
        Ok((0..count).try_for_each(|_| self.tenant.update(&self.counter, 1, 1))?)
    }

    /// How many of the added launches the driver has.
    fn released(&self) -> u64 {
        self.tenant.context.stats().launches - self.launches_before
    }

    /// Lets its work end, and starts another kernel that runs until it is released.
    fn with_next_burst(self) -> Outcome<Self> {
        self.hold.release();
        self.tenant.stream.with_timeout(PATIENCE).synchronize()?;
        let hold = self.tenant.hold()?;
        Ok(Self { launches_before: self.tenant.context.stats().launches, hold, ..self })
    }

    fn finish(self) -> Outcome<u32> {
        self.hold.release();
        Ok(self.tenant.stream.with_timeout(PATIENCE).download(&self.counter)?[0])
    }
}

fn turns() -> usize {
    device().properties().work_queues as usize / 2
}

fn tenants(count: usize) -> Outcome<Vec<Tenant>> {
    (0..count).map(|_| Ok(own_tenant("busy")?)).collect()
}

fn finish_all(busy: Vec<Busy>) -> Outcome<Vec<u32>> {
    busy.into_iter().map(Busy::finish).collect()
}

/// Busy tenants that have taken every turn, and another that has none.
fn holders_and_one_more() -> Outcome<(Vec<Busy>, Busy)> {
    let mut holders = Busy::start_all(tenants(turns() + 1)?)?;
    let last = holders.remove(turns());
    holders.iter().try_for_each(|holder| holder.add(1))?;
    Ok((holders, last))
}

/// Runs `test` on each of `count` busy tenants that have no turn, and one launch held. Returns their counters.
fn without_a_turn(count: usize, test: impl Fn(usize, &Busy) -> Outcome) -> Outcome<Vec<u32>> {
    let busy = Busy::start_all(tenants(turns() + count)?)?;
    busy.iter().try_for_each(|busy| busy.add(1))?;
    for (index, held) in busy[turns()..].iter().enumerate() {
        assert_eq!(held.released(), 0);
        test(index, held)?;
    }
    Ok(finish_all(busy)?.split_off(turns()))
}

/// How many graphs the stand-in is asked to build during `act`.
fn builds_in(control: CudaControl, act: impl FnOnce()) -> u64 {
    let before = control.calls("cuGraphInstantiateWithFlags");
    act();
    control.calls("cuGraphInstantiateWithFlags") - before
}

fn turn_on() {
    device().set_fair_scheduling(true);
}

/// Loads the kernels and makes the room for graphs, which on a slow host can take several attempts.
fn first_tenant() -> Outcome<Tenant> {
    let tenant = own_tenant("first")?;
    turn_on();
    cuda_stand_in().inspect(|&control| eventually("the room is whole", || builds_in(control, turn_on) == 0));
    Ok(tenant)
}

/// Has a tenant that gets no turn hold a burst of each length, beside neighbours whose kernels run all the while.
fn hold_bursts(lengths: impl Iterator<Item = u32> + Clone, before_the_end: impl FnOnce()) -> Outcome {
    let (busy, mut last) = holders_and_one_more()?;
    for length in lengths.clone() {
        last.add(length)?;
        last = last.with_next_burst()?;
    }
    let launches: u32 = lengths.sum();
    assert_eq!(last.tenant.context.stats().batch_hits, u64::from(launches));
    before_the_end();
    assert_eq!(last.finish()?, launches);
    finish_all(busy).map(drop)
}

fn busy_tenants_leave_half_of_the_work_queues_free() -> Outcome {
    let bystander = own_tenant("bystander")?;
    bystander.exercise(1)?;
    let mut busy = Busy::start_all(tenants(turns() + 3)?)?;
    busy.iter().try_for_each(|busy| busy.add(5))?;
    let released: Vec<_> = busy.iter().map(Busy::released).collect();
    assert_eq!(released, [vec![5; turns()], vec![0; 3]].concat());
    bystander.exercise(2)?;

    // It needs no turn to go on, and its launches go as one graph.
    let last = busy.remove(turns());
    let context = last.tenant.context.clone();
    assert_eq!((last.finish()?, context.stats().batch_hits), (5, 5));
    assert_eq!(finish_all(busy)?, vec![5; turns() + 2]);
    Ok(())
}

fn a_higher_priority_takes_a_turn_over() -> Outcome {
    let mut all = tenants(turns())?;
    for priority in [Priority::Low, Priority::High] {
        all.push(Tenant::build(builder("late").priority(priority))?);
    }
    let busy = Busy::start_all(all)?;
    let (holders, low, high) = (&busy[..turns()], &busy[turns()], &busy[turns() + 1]);
    let add_to_holders = || -> Outcome<u64> {
        holders.iter().try_for_each(|holder| holder.add(1))?;
        Ok(holders.iter().map(Busy::released).sum())
    };
    let each = turns() as u64;
    assert_eq!(add_to_holders()?, each);
    thread::sleep(MOMENT);
    low.add(1)?;
    assert_eq!(add_to_holders()?, 2 * each);
    high.add(1)?;
    assert_eq!(add_to_holders()?, 3 * each - each.min(1), "one holder has lost its turn");
    assert_eq!(finish_all(busy)?, [vec![3; turns()], vec![1; 2]].concat());
    Ok(())
}

fn a_repeated_burst_stays_one_graph_when_turns_are_free() -> Outcome {
    let mut busy = Busy::start_all(tenants(turns() + 1)?)?;
    busy.iter().try_for_each(|busy| busy.add(20))?;
    let mut last = busy.remove(turns());
    finish_all(busy)?;
    // After a short burst it takes turns again.
    for (count, sent_at_once) in [(20, 0), (2, 0), (2, if turns() > 0 { 2 } else { 0 })] {
        last = last.with_next_burst()?;
        last.add(count)?;
        assert_eq!(last.released(), sent_at_once);
    }
    assert_eq!(last.finish()?, 44);
    Ok(())
}

fn a_long_burst_gives_its_turn_up_once_turns_are_scarce() -> Outcome {
    let on_a_turn = if turns() > 0 { 20 } else { 0 };
    for (others, next_sent_at_once) in [(0, on_a_turn), (turns(), 0)] {
        let mut busy = Busy::start_all(tenants(1 + others)?)?;
        busy.iter().try_for_each(|busy| busy.add(20))?;
        let mut first = busy.remove(0);
        assert_eq!(first.released(), on_a_turn);
        finish_all(busy)?;
        first = first.with_next_burst()?;
        first.add(20)?;
        assert_eq!(first.released(), next_sent_at_once);
        assert_eq!(first.finish()?, 40);
    }
    Ok(())
}

fn foreign_work_is_not_held_and_keeps_its_order() -> Outcome {
    let busy = Busy::start_all(tenants(turns() + 2)?)?;
    busy.iter().try_for_each(|busy| busy.add(2))?;
    let (scoped, exposed) = (&busy[turns()], &busy[turns() + 1]);
    assert_eq!((scoped.released(), exposed.released()), (0, 0));
    assert_eq!(scoped.tenant.stream.with_timeout(PATIENCE).with_raw((), |_| scoped.released())?, 2);
    exposed.tenant.stream.raw()?;
    assert_eq!(exposed.released(), 2);
    [scoped, exposed].iter().try_for_each(|busy| busy.add(1))?;
    assert_eq!((scoped.released(), exposed.released()), (2, 3));
    assert_eq!(finish_all(busy)?[turns()..], [3, 3]);
    Ok(())
}

fn a_raw_handle_releases_what_was_held_before_the_setting_went_off() -> Outcome {
    let counters = without_a_turn(1, |_, held| {
        device().set_fair_scheduling(false);
        held.tenant.stream.raw()?;
        assert_eq!(held.released(), 1);
        Ok(())
    })?;
    assert_eq!(counters, [1]);
    Ok(())
}

fn foreign_work_overtakes_nothing_that_other_streams_hold() -> Outcome {
    type Way = fn(&Tenant, &Buffer<u32>) -> ctxrt::Result<()>;
    // Each queues one launch, which foreign work may follow from then on.
    let ways: [Way; 5] = [
        |last, data| last.stream.raw().and_then(|_| last.update(data, 10, 3)),
        |last, data| last.update(data, 10, 3).and_then(|()| last.stream.raw().map(drop)),
        |last, data| last.update(data, 10, 3).and_then(|()| last.stream.with_raw((), drop)),
        |last, data| last.update(data, 10, 3).and_then(|()| last.stream.flush()),
        |last, data| last.update(data, 10, 3).and_then(|()| last.stream.record_timed_event()?.raw().map(drop)),
    ];
    // Making a stream can wait for running kernels, so these go to the pool first.
    drop((0..4 * ways.len()).map(|_| builder("pooled").build()).collect::<Result<Vec<_>, _>>()?);
    let counters = without_a_turn(ways.len(), |index, held| {
        let (middle, last) = (held.tenant.with_new_stream()?, held.tenant.with_new_stream()?);
        middle.update(&held.counter, 10, 2)?;
        held.tenant.update(&held.counter, 10, 0)?;
        ways[index](&last.on(&last.stream.with_timeout(PATIENCE)), &held.counter)?;
        assert_eq!(held.released(), 4, "in way {index}");
        Ok(())
    })?;
    assert_eq!(counters, [1203; 5]);
    Ok(())
}

fn a_wait_for_held_work_does_not_cover_later_work() -> Outcome {
    let mut busy = Busy::start_all(tenants(turns() + 2)?)?;
    busy.iter().try_for_each(|busy| busy.add(1))?;
    for (is_on_host, Busy { tenant, counter, hold, .. }) in [false, true].into_iter().zip(busy.split_off(turns())) {
        let mut waiter = tenant.stream.with_timeout(PATIENCE);
        if !is_on_host {
            waiter = tenant.context.create_stream()?.with_timeout(PATIENCE);
            tenant.on(&waiter).update(&counter, 1, 1)?;
        }
        thread::scope(|scope| {
            let waiting = scope.spawn(|| waiter.synchronize());
            thread::sleep(5 * MOMENT);
            let later = tenant.hold()?;
            tenant.stream.on_complete(drop)?;
            hold.release();
            join(waiting).map(|()| later.release())
        })?;
    }
    finish_all(busy).map(drop)
}

fn a_flood_of_held_launches_waits_for_room() -> Outcome {
    let (busy, flooded) = holders_and_one_more()?;
    flooded.add(1)?;
    let impatient = flooded.tenant.on(&flooded.tenant.stream.with_timeout(MOMENT));
    let mut queued = 1;
    let refusal = loop {
        match impatient.update(&flooded.counter, 1, 1) {
            Ok(()) => queued += 1,
            refusal => break refusal,
        }
    };
    fails(refusal, TimedOut, &[]);
    assert_eq!((queued, flooded.finish()?), (1024, 1024));
    finish_all(busy).map(drop)
}

/// Without a reserve, the driver makes room at every 43rd graph. On a GPU that outlasts the neighbours' patience.
fn new_graphs_of_held_work_do_not_wait_for_neighbours() -> Outcome {
    let _first = first_tenant()?;
    let stalls = || cuda_stand_in().map(|control| control.stalls());
    let before = stalls();
    hold_bursts(2..47, || assert_eq!(stalls(), before))
}

fn held_work_keeps_the_graphs_that_repeat_and_no_others() -> Outcome {
    let (_first, control) = (first_tenant()?, CudaControl::load());
    let built = || control.calls("cuGraphInstantiateWithFlags");
    let (built_before, live_before) = (built(), control.live().graphs);
    let (four_passes_of_ten, five_others) = ((2..12).cycle().take(40), 12..17);
    hold_bursts(four_passes_of_ten.chain(five_others), || {
        assert_eq!(built() - built_before, 2 * 10 + 5);
        // Each shape keeps a graph and its executable form.
        eventually("the ten and the newest are kept", || control.live().graphs == live_before + 2 * 11);
    })
}

fn room_for_graphs_that_was_refused_is_made_at_the_next_turning_on() -> Outcome {
    device().set_fair_scheduling(false);
    let (_first, control) = (own_tenant("first")?, CudaControl::load());
    control.fail_next_call("cuGraphInstantiateWithFlags", OUT_OF_MEMORY);
    assert_eq!(builds_in(control, turn_on), 1);
    assert_eq!(builds_in(control, || drop(own_tenant("second").unwrap())), 0, "a new context stalls its neighbours");
    eventually("the room has been made", || builds_in(control, turn_on) == 512);
    assert_eq!(control.live().graphs, 0);
    Ok(())
}

fn launches_whose_graph_is_refused_stay_held() -> Outcome {
    let (_first, control) = (first_tenant()?, CudaControl::load());
    for refused in ["cuGraphInstantiateWithFlags", "cuGraphLaunch"] {
        let (busy, mut last) = holders_and_one_more()?;
        control.fail_every_call(refused, OUT_OF_MEMORY);
        let (context, attempts_before) = (last.tenant.context.clone(), control.calls(refused));
        let next_hold = last.tenant.hold()?;
        last.add(20)?;
        std::mem::replace(&mut last.hold, next_hold).release();
        eventually("the next long kernel has started", || last.released() > 0);
        thread::sleep(MOMENT);
        assert_eq!(last.released(), 1, "launches block a work queue after {refused} has failed");
        assert_eq!(last.finish()?, 20);
        assert_eq!((control.calls(refused) - attempts_before, context.stats().batch_misses), (1, 21));
        control.stop_failing();
        finish_all(busy)?;
    }
    Ok(())
}

/// A full trace forbids graphs, and may start while a run of held launches is being gathered into one.
fn traces_that_start_and_stop_lose_no_held_launch() -> Outcome {
    const RUNS: u32 = 200;
    const RUN_LENGTH: u32 = 256;
    let file = tempfile::NamedTempFile::new()?;
    let (busy, Busy { tenant, counter, hold, .. }) = holders_and_one_more()?;
    hold.release();
    for run in 1..=RUNS {
        let hold = tenant.hold()?;
        (0..RUN_LENGTH).try_for_each(|_| tenant.update(&counter, 1, 1))?;
        hold.release();
        // The run is gathered just after the stream is seen to be idle.
        while tenant.context.stats().queue_depth > u64::from(RUN_LENGTH) {
            thread::yield_now();
        }
        let start_at = Instant::now() + Duration::from_micros(run.into());
        while Instant::now() < start_at {}
        ctxrt::start_trace(file.path())?;
        ctxrt::stop_trace()?;
        assert_eq!(tenant.stream.download(&counter)?, [run * RUN_LENGTH]);
    }
    finish_all(busy).map(drop)
}
