//! Each scenario runs in a process of its own, which must end with the children, descriptors and mappings it began with.

mod arguments;
mod blocking;
mod budgets;
mod devices;
mod errors;
mod faults;
mod frozen;
mod graphs;
mod leaks;
mod memory;
mod ordering;
mod pools;
#[allow(dead_code, reason = "the other test program uses the rest")]
#[path = "../../survival/linux/processes.rs"]
mod processes;
mod state;
mod statistics;
mod tenant;

use std::process::Command;
use std::time::Duration;

use ctxrt::{Functions, Result};
use ctxrt_cuda_standin::Control;
use libtest_mimic::{Arguments, Trial};

use processes::Census;
use tenant::{Placement, Tenant};

const SCENARIO: &str = "SURVIVAL_SCENARIO";
/// Only a broken scenario takes this long.
const HANG: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
enum Body {
    Once(fn() -> Result<()>),
    /// Runs for a context of each [`Placement`].
    Everywhere(fn(Tenant) -> Result<()>),
    /// Likewise, for those in another process.
    Remote(fn(Tenant) -> Result<()>),
}

type Scenario = (&'static str, Body);

macro_rules! scenarios {
    ($($body:ident $module:ident::$name:ident,)*) => {
        &[$((concat!(stringify!($module), "::", stringify!($name)), Body::$body($module::$name))),*]
    };
}

const ANY_DEVICE: &[Scenario] = scenarios![
    Everywhere arguments::values_and_bytes_arrive,
    Everywhere arguments::slices_of_every_kind_of_memory_arrive,
    Everywhere arguments::frozen_and_growable_buffers_arrive,
    Everywhere arguments::a_wrong_argument_is_named,
    Everywhere arguments::sizes_have_limits,
    Everywhere arguments::a_function_has_the_stack_of_a_main_thread,
    Everywhere errors::an_unknown_name_lists_the_known_ones,
    Everywhere errors::a_panic_loses_nothing,
    Everywhere errors::a_user_error_keeps_its_sources,
    Everywhere errors::an_unruly_error_loses_nothing,
    Everywhere errors::waiting_for_oneself_is_refused,
    Everywhere ordering::a_call_is_ordered_like_a_launch,
    Everywhere ordering::a_call_is_ordered_with_host_tasks_and_batches,
    Everywhere ordering::a_call_is_ordered_with_other_contexts,
    Everywhere ordering::side_streams_are_part_of_the_call,
    Everywhere ordering::the_context_waits_for_its_side_streams,
    Everywhere ordering::a_call_does_not_wait_for_the_device,
    Everywhere ordering::calls_nest,
    Everywhere ordering::foreign_work_is_part_of_the_call,
    Everywhere ordering::random_work_on_many_threads_matches_a_model,
    Everywhere graphs::a_kept_graph_runs_only_on_its_buffers,
    Everywhere graphs::a_kept_graph_follows_a_buffer_that_grows,
    Everywhere graphs::batches_follow_changing_arguments,
    Everywhere state::each_context_has_its_own,
    Everywhere state::closing_drops_it,
    Everywhere state::dropping_the_context_drops_it,
    Everywhere state::slow_destructors_hold_up_no_other_context,
    Everywhere statistics::the_work_of_functions_is_counted,
    Remote statistics::a_call_is_one_operation_and_its_wait_counts,
    Everywhere memory::one_limit_covers_caller_and_function,
    Everywhere memory::temporary_buffers_stop_counting,
    Everywhere memory::an_unread_reply_still_counts,
    Everywhere memory::state_sleeps_with_its_context,
    Everywhere memory::the_limit_holds_while_both_sides_allocate,
    Everywhere memory::pending_frees_count_on_either_side,
    Everywhere budgets::functions_keep_to_the_budget,
    Everywhere budgets::what_dropped_contexts_still_hold_is_waited_for,
    Everywhere budgets::state_is_evicted_and_evicts,
    Everywhere budgets::state_wakes_with_its_context_or_not_at_all,
    Everywhere budgets::busy_functions_take_turns,
    Everywhere budgets::a_function_waits_for_room_no_longer_than_it_asks,
    Everywhere budgets::trimming_reaches_the_cache_of_functions,
    Once budgets::a_lost_worker_leaves_the_budget,
    Once budgets::what_a_lost_sleeper_has_frozen_wakes_alone,
    Once budgets::workers_without_contexts_hold_none_of_the_budget,
    Once budgets::a_spare_wakes_nobody,
    Everywhere blocking::a_blocked_function_holds_up_no_other_context,
    Remote blocking::a_call_outlives_its_time_out_and_its_future,
    Remote blocking::calls_behind_a_blocked_function_keep_their_time_outs,
    Remote blocking::work_before_a_blocked_function_is_seen_to_end,
    Remote blocking::an_abort_ends_a_blocked_call,
    Remote blocking::dropping_everything_ends_a_blocked_worker,
    Remote faults::a_fault_in_a_function_is_reported,
    Once faults::a_function_that_ends_its_process_loses_one_worker,
    Once faults::a_forked_child_does_not_hide_the_end_of_its_worker,
    Once faults::suspects_are_those_with_unfinished_work,
    Once faults::a_fault_on_a_side_stream_has_a_suspect,
    Once frozen::what_functions_allocate_leaves_its_addresses_free,
    Once frozen::a_shortage_of_descriptors_leaves_no_trace,
    Once pools::spares_are_warm_and_replaced,
    Once pools::a_worker_holds_contexts_with_their_own_settings,
    Once pools::preloaded_memory_outlives_workers_and_sleep,
    Once pools::what_a_warm_up_freezes_serves_later_contexts,
    Once pools::a_failing_warm_up_is_named,
    Once pools::a_failing_warm_up_backs_off,
    Once pools::many_threads_take_workers,
    Once devices::a_worker_finds_its_device_in_a_changed_environment,
    Once leaks::contexts_and_streams_leave_nothing_in_a_worker,
];

const NO_GPU: &[Scenario] = scenarios![
    Remote blocking::dropping_everything_ends_an_endless_kernel,
    Remote blocking::dropping_everything_ends_an_endless_side_stream,
];

const CUDA: &[Scenario] = scenarios![
    Once devices::every_spelling_of_a_uuid_opens_its_device,
    Once devices::a_worker_asks_for_more_work_queues_unless_the_user_has_chosen,
];

const STAND_IN: &[Scenario] = scenarios![
    Everywhere graphs::batches_become_graphs,
    Everywhere statistics::a_cut_in_a_function_is_counted,
    Everywhere statistics::the_local_memory_of_functions_is_counted_and_capped,
    Once statistics::a_function_waits_by_the_policy_of_its_context,
    Once devices::workers_are_refused_under_mps,
    Once pools::a_spare_has_pages_for_its_first_growable_buffers,
    Once pools::empty_growable_buffers_give_their_ready_pages_back,
];

/// Run under fair scheduling with one work queue, where no stream ever gets a turn.
const WITHOUT_A_TURN: &[Scenario] = scenarios![
    Everywhere ordering::a_call_is_ordered_like_a_launch,
    Everywhere ordering::a_call_does_not_wait_for_earlier_launches,
    Everywhere ordering::random_work_on_many_threads_matches_a_model,
];

pub fn main() {
    let registrations = [
        arguments::register,
        blocking::register,
        budgets::register,
        devices::register,
        errors::register,
        faults::register,
        frozen::register,
        graphs::register,
        memory::register,
        ordering::register,
        pools::register,
        state::register,
        statistics::register,
        tenant::register,
    ];
    registrations.iter().fold(Functions::new(), |functions, register| register(functions)).serve_if_worker();
    match std::env::var(SCENARIO) {
        Ok(name) => play(&name),
        Err(_) => run_scenarios(),
    }
}

fn run_scenarios() {
    let mut trials = Vec::new();
    let mut add = |device: &str, environment: &[(&str, &str)], suited: &[&[Scenario]]| {
        for (name, _) in suited.concat() {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.env(SCENARIO, name).envs(environment.iter().copied());
            trials.push(Trial::test(format!("{device}::{name}"), move || match command.output()? {
                output if output.status.success() => Ok(()),
                output => Err(format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr)).into()),
            }));
        }
    };
    let mut arguments = Arguments::from_args();
    if std::env::var_os("CTXRT_DEVICE").is_some() {
        // Scenarios watch the device's free memory.
        arguments.test_threads.get_or_insert(1);
        let device = tenant::device();
        add(device.id(), &[], &[ANY_DEVICE, if tenant::on_cpu() { NO_GPU } else { CUDA }]);
    } else {
        let library = ctxrt_cuda_standin::library_path();
        let stand_in = [("CTXRT_DEVICE", "cuda:1"), ("CTXRT_CUDA_LIBRARY", library.to_str().unwrap())];
        add("cpu", &[("CTXRT_DEVICE", "cpu")], &[ANY_DEVICE, NO_GPU]);
        add("races", &[("CTXRT_DEVICE", "cpu"), ("CTXRT_CHECK", "races")], &[ANY_DEVICE]);
        add("stand-in", &stand_in, &[ANY_DEVICE, NO_GPU, CUDA, STAND_IN]);
        let fair = [("CTXRT_FAIR_SCHEDULING", "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")];
        add("fair", &[stand_in, fair].concat(), &[WITHOUT_A_TURN]);
    }
    libtest_mimic::run(&arguments, trials).exit();
}

fn play(name: &str) {
    std::thread::spawn(|| {
        std::thread::sleep(HANG);
        eprintln!("the scenario hangs");
        std::process::abort();
    });
    let scenarios = [ANY_DEVICE, NO_GPU, CUDA, STAND_IN, WITHOUT_A_TURN].concat();
    let (_, body) = scenarios.into_iter().find(|(known, _)| *known == name).expect("a known scenario");
    // A driver keeps descriptors from its first use on.
    Tenant::new(Placement::Shared).and_then(|tenant| tenant.check().and(tenant.context.close())).unwrap();
    let before = Census::take();
    let in_each = |placements: &[Placement], scenario: fn(Tenant) -> Result<()>| {
        for &placement in placements {
            eprintln!("in a context that is {placement:?}");
            Tenant::new(placement).and_then(scenario).unwrap();
        }
    };
    match body {
        Body::Once(scenario) => scenario().unwrap(),
        Body::Everywhere(scenario) => in_each(&[Placement::LOCAL, Placement::REMOTE].concat(), scenario),
        Body::Remote(scenario) => in_each(Placement::REMOTE, scenario),
    }
    before.await_return();
    if tenant::on_stand_in() {
        assert_eq!(Control::load().misuse(), Vec::<String>::new());
    }
}
