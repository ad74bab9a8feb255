//! GPT-2 small with seeded weights: tokens from many tenants, recovery from faults, and what a tenant costs.

mod peer;
mod recovery;
mod settings;

use anyhow::{Result, ensure};
use ctxrt::{Context, ContextBuilder, Isolation};
use ctxrt_gpt2::shape::{Shape, seeded_weights};
use ctxrt_gpt2::{Engine, Model, Tenant};

use super::several;
use crate::harness::{Bench, time_threads};
use crate::report::Unit;
use crate::rig::Rig;
use peer::{PeerModel, PeerTenant};

const TENANTS: usize = 8;
/// What a tenant decodes in one sample.
const TOKENS: usize = 28;

/// The model, and the right answer to each tenant's prompt. Tenant `i` has the one token `i % TENANTS` as its prompt.
struct Workload {
    shape: Shape,
    weights: Vec<f32>,
    model: Model,
    with_cublas: Model,
    tokens: usize,
    answers: Vec<Vec<u32>>,
}

impl Workload {
    fn new(bench: &Bench, rig: &Rig) -> Result<Self> {
        let (shape, tokens) = (if bench.smoke { Shape::TINY } else { Shape::SMALL }, bench.scaled(TOKENS));
        let weights = seeded_weights(&shape, 0);
        let frozen = rig.tenant()?.default_stream().upload(&weights)?.freeze()?;
        let model = Model::new(shape, Engine::Kernels, frozen.clone())?;
        let with_cublas = Model::new(shape, Engine::Cublas, frozen)?;
        let mut alone = Tenant::new(rig.device.context(), &model)?;
        let answers = (0..TENANTS as u32).map(|prompt| alone.generate(&[prompt], tokens)).collect::<Result<_, _>>()?;
        Ok(Self { shape, weights, model, with_cublas, tokens, answers })
    }

    /// Seconds for a token, while all the tenants decode at once.
    fn sample<T: Send>(
        &self,
        tenants: &mut [T],
        generate: impl Fn(&mut T, u32, usize) -> Result<Vec<u32>> + Sync,
    ) -> Result<f64> {
        let work = |(prompt, tenant): &mut (usize, &mut T)| {
            let answer = generate(tenant, *prompt as u32, self.tokens)?;
            ensure!(
                answer == self.answers[*prompt],
                "tenant {prompt} gave {answer:?}, not {:?}",
                self.answers[*prompt]
            );
            Ok(())
        };
        // The driver sets a thread up at its first launch.
        let prepare = |(_, tenant): &mut (usize, &mut T)| generate(tenant, 0, 1).map(drop);
        time_threads(&mut Vec::from_iter((0..TENANTS).cycle().zip(tenants)), self.tokens, prepare, work)
    }

    fn sample_ours(&self, tenants: &mut [Tenant]) -> Result<f64> {
        self.sample(tenants, |tenant, prompt, count| Ok(tenant.generate(&[prompt], count)?))
    }
}

pub fn run(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let workload = Workload::new(bench, rig)?;
    if bench.wants("gpt2/shared") {
        beside_cudarc(bench, rig, &workload)?;
    }
    if bench.wants("gpt2/worker/kernels") {
        in_a_worker(bench, rig, &workload, Engine::Kernels)?;
    }
    if bench.wants("gpt2/worker/cublas") {
        if bench.smoke {
            eprintln!("gpt2/worker/cublas is left out of a smoke run, since it needs a real GPU");
        } else {
            in_a_worker(bench, rig, &workload, Engine::Cublas)?;
        }
    }
    if bench.wants("gpt2/memory") {
        memory(bench, rig, &workload)?;
    }
    settings::run(bench, rig, &workload)?;
    recovery::run(bench, rig, &workload)
}

fn tenants(count: usize, contexts: &ContextBuilder, model: &Model) -> Result<Vec<Tenant>> {
    several(count, || Ok(Tenant::new(contexts.clone(), model)?))
}

fn beside_cudarc(bench: &mut Bench, rig: &Rig, workload: &Workload) -> Result<()> {
    let untracked = PeerModel::new(&rig.untracked, workload.shape, &workload.weights)?;
    let tracked = PeerModel::new(&rig.cudarc, workload.shape, &workload.weights)?;
    for (count, who) in [(1, "1 `Shared` tenant"), (TENANTS, "8 `Shared` tenants")] {
        let mut ours = tenants(count, &rig.device.context(), &workload.model)?;
        let mut best = several(count, || PeerTenant::with_graph(&untracked))?;
        let mut default = several(count, || PeerTenant::new(&tracked))?;
        bench
            .row(format!("gpt2/shared/{count:02}"), format!("A token of GPT-2, {who}"))
            .fine()
            .target(1.0)
            .ours(|| workload.sample_ours(&mut ours))
            .against("cudarc, tracking off, graphs", || workload.sample(&mut best, PeerTenant::generate))
            .against("cudarc", || workload.sample(&mut default, PeerTenant::generate))
            .run()?;
    }
    Ok(())
}

fn in_a_worker(bench: &mut Bench, rig: &Rig, workload: &Workload, engine: Engine) -> Result<()> {
    let (name, work, model) = match engine {
        Engine::Kernels => ("gpt2/worker/kernels", "A token of GPT-2, 8 tenants in one worker", &workload.model),
        Engine::Cublas => ("gpt2/worker/cublas", "The same with cuBLAS", &workload.with_cublas),
    };
    let worker = rig.device.workers().spares(0).build()?.take()?;
    let mut isolated = tenants(TENANTS, &worker.context(), model)?;
    let mut shared = tenants(TENANTS, &rig.device.context(), model)?;
    bench
        .row(name, work)
        .target(0.9)
        .ours(|| workload.sample_ours(&mut isolated))
        .against("`Shared`", || workload.sample_ours(&mut shared))
        .run()
}

/// Tenants stay until the row ends, so that none reuses what another has freed.
fn memory(bench: &mut Bench, rig: &Rig, workload: &Workload) -> Result<()> {
    let worker = rig.device.workers().spares(0).build()?.take()?;
    let (gauge, process) = (worker.context().build()?, rig.device.context().isolation(Isolation::Process));
    let (mut in_worker, mut in_processes) = (Vec::new(), Vec::new());
    let add = |kept: &mut Vec<Tenant>, contexts: &ContextBuilder, count: usize, gauge: &Context| {
        let before = gauge.available_device_memory()?;
        let mut added = tenants(count, contexts, &workload.model)?;
        workload.sample_ours(&mut added)?;
        kept.append(&mut added);
        // A ratio needs more than nothing.
        Ok(before.saturating_sub(gauge.available_device_memory()?).max(1) as f64 / count as f64)
    };
    let mut counted = tenants(1, &rig.device.context(), &workload.model)?;
    workload.sample_ours(&mut counted)?;
    bench
        .row("gpt2/memory", "Device memory of one more tenant in a worker")
        .at_most(2)
        .unit(Unit::Bytes)
        .ours(|| add(&mut in_worker, &worker.context(), TENANTS, &gauge))
        .against("its buffers", || Ok(counted[0].context().memory_usage().in_use as f64))
        .against("`Process`", || add(&mut in_processes, &process, 1, &gauge))
        .run()
}
