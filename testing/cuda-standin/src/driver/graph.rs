//! Graphs, as chains of commands.

use std::sync::Arc;

use ctxrt_hal::{Command, OwnedCommand};

use super::module::{Function, KernelNode};
use super::stream::{Stream, Timeline};
use super::{Handle, In, Out, Outcome, code, context, misuse, new_handle, state};

/// A launch, copy or fill.
#[derive(Clone)]
pub struct Node {
    handle: Handle,
    command: OwnedCommand,
    function: Option<Arc<Function>>,
}

impl Node {
    /// `function` is the kernel of a launch.
    pub fn new(command: &Command<'_>, function: Option<Arc<Function>>) -> Self {
        Self { handle: new_handle(), command: command.into(), function }
    }

    pub fn run(&self, timeline: &Timeline) -> Outcome {
        if self.function.as_ref().is_some_and(|function| function.is_unloaded()) {
            return Err(misuse(code::INVALID_HANDLE, "the kernel's module was unloaded"));
        }
        self.function.as_deref().map_or(Ok(()), Function::reserve_local_memory)?;
        self.function.iter().for_each(|function| function.start_services());
        if let (Some(function), Command::Launch(launch)) = (&self.function, self.command.as_command()) {
            function.check_reach(launch.arguments)?;
        }
        let pieces = super::seams::split(self.command.as_command())?;
        // SAFETY: the function keeps its code.
        pieces.iter().try_for_each(|piece| unsafe { timeline.submit(piece) }.map(drop))
    }
}

#[derive(Clone, Default)]
pub struct Graph(Arc<Vec<Node>>);

impl Graph {
    pub fn of(nodes: Vec<Node>) -> Self {
        Self(Arc::new(nodes))
    }
}

pub fn create(graph: Out<Handle>, _flags: u32) -> Outcome {
    graph.set(state().graphs.insert(Graph::default()))
}

pub fn destroy(graph: Handle) -> Outcome {
    state().graphs.remove(graph).map(drop)
}

pub fn add_kernel(
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
    kernel: In<KernelNode>,
) -> Outcome {
    let (context, mut state) = (context::current()?, state());
    let added = kernel.get()?.to_node(&mut state, &context)?;
    let nodes = Arc::make_mut(&mut state.graphs.get(graph)?.0);
    if after.slice(count)? != nodes.last().map(|last| last.handle).as_slice() {
        return Err(misuse(code::NOT_SUPPORTED, "the stand-in runs only chains, and this node does not extend one"));
    }
    node.set(added.handle)?;
    nodes.push(added);
    Ok(())
}

pub fn instantiate(executable: Out<Handle>, graph: Handle, _flags: u64) -> Outcome {
    context::current()?;
    let mut state = state();
    let graph = state.graphs.get(graph)?.clone();
    let handle = state.executables.insert(graph);
    state.grow_stream_table();
    executable.set(handle)
}

pub fn patch(executable: Handle, node: Handle, kernel: In<KernelNode>) -> Outcome {
    let context = context::current().map_err(|code| misuse(code, "the driver crashes with no context current"))?;
    let mut state = state();
    let patched = Node { handle: node, ..kernel.get()?.to_node(&mut state, &context)? };
    let nodes = Arc::make_mut(&mut state.executables.get(executable)?.0);
    let slot = nodes.iter_mut().find(|slot| slot.handle == node && slot.function.is_some());
    *slot.ok_or_else(|| misuse(code::INVALID_VALUE, "the graph has no such kernel node"))? = patched;
    Ok(())
}

pub fn launch(executable: Handle, stream: Handle) -> Outcome {
    let stream = Stream::uncaptured(stream)?;
    let graph = state().executables.get(executable)?.clone();
    // A refused graph runs none of its nodes.
    graph.0.iter().filter_map(|node| node.function.as_deref()).try_for_each(Function::reserve_local_memory)?;
    graph.0.iter().try_for_each(|node| node.run(&stream.timeline))
}

pub fn destroy_executable(executable: Handle) -> Outcome {
    state().executables.remove(executable).map(drop)
}
