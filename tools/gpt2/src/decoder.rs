//! The forward pass for one token.

use ctxrt::{Buffer, Error, Graph, Launch, Result, Slice, SliceMut, Stream};

use crate::cublas::Cublas;
use crate::kernels::{CHOOSE_THREADS, Ending, Kernels, LINEAR_ROWS, LINEAR_THREADS, THREADS};
use crate::shape::{Layout, Linear, Norm, Shape};
use crate::tenant::{Launching, Settings};

/// What one context keeps from token to token.
pub struct Decoder {
    settings: Settings,
    layout: Layout,
    kernels: Kernels,
    cublas: Option<CublasProducts>,
    activations: Activations,
    replay: Replay,
}

struct CublasProducts {
    cublas: Cublas,
    products: Buffer<f32>,
}

struct Activations {
    position: Buffer<u32>,
    hidden: Buffer<f32>,
    normalized: Buffer<f32>,
    query_key_value: Buffer<f32>,
    attended: Buffer<f32>,
    expanded: Buffer<f32>,
    logits: Buffer<f32>,
    next_token: Buffer<u32>,
}

/// The first pass is launched kernel by kernel, which is sooner done than a graph is built. The second is recorded.
enum Replay {
    FirstPass,
    NotRecorded,
    Recorded { graph: Graph, weights: u64, cache: u64 },
}

impl Decoder {
    pub fn new(stream: &Stream, settings: Settings) -> Result<Self> {
        settings.shape.check().map_err(Error::user)?;
        let (width, vocabulary) = (settings.shape.width as usize, settings.shape.vocabulary as usize);
        let cublas = || -> Result<_> {
            Ok(CublasProducts { cublas: Cublas::new(stream)?, products: stream.zeros(vocabulary.max(4 * width))? })
        };
        Ok(Self {
            settings,
            layout: Layout::of(&settings.shape),
            kernels: Kernels::load(stream.context())?,
            cublas: settings.uses_cublas().then(cublas).transpose()?,
            activations: Activations {
                position: stream.zeros(1)?,
                hidden: stream.zeros(width)?,
                normalized: stream.zeros(width)?,
                query_key_value: stream.zeros(3 * width)?,
                attended: stream.zeros(width)?,
                expanded: stream.zeros(4 * width)?,
                logits: stream.zeros(vocabulary)?,
                next_token: stream.zeros(1)?,
            },
            replay: Replay::FirstPass,
        })
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// Queues the pass for `token` at `position`, which adds to the cache. A token outside the vocabulary faults.
    pub fn feed(
        &mut self,
        stream: &Stream,
        weights: Slice<'_, f32>,
        cache: &mut SliceMut<'_, f32>,
        position: u32,
        token: u32,
    ) -> Result<()> {
        let shape = self.settings.shape;
        if position >= shape.positions || cache.len() < shape.cache_len(position as usize + 1) {
            return Err(Error::user(format!("position {position} is past the end of the model or of the cache")));
        }
        if self.settings.launches_as(Launching::Batch) {
            return stream.batch(|| {
                self.embed(stream, weights, position, token)?;
                self.forward(stream, weights, cache)
            });
        }
        self.embed(stream, weights, position, token)?;

        let addresses = (weights.address(), cache.address());
        match &self.replay {
            _ if self.settings.launches_as(Launching::Plain) => self.forward(stream, weights, cache),
            Replay::Recorded { graph, weights, cache } if (*weights, *cache) == addresses => stream.replay(graph),
            Replay::FirstPass => {
                self.replay = Replay::NotRecorded;
                self.forward(stream, weights, cache)
            }
            _ => {
                let (graph, ()) = stream.context().record(|recorder| self.forward(recorder, weights, cache))?;
                self.replay = Replay::Recorded { graph: graph.clone(), weights: addresses.0, cache: addresses.1 };
                stream.replay(&graph)
            }
        }
    }

    /// Waits for the last pass, and returns the token that it chose.
    pub fn next_token(&self, stream: &Stream) -> Result<u32> {
        let mut token = [0];
        stream.download_into(&mut token, &self.activations.next_token)?;
        Ok(token[0])
    }

    fn embed(&mut self, stream: &Stream, weights: Slice<'_, f32>, position: u32, token: u32) -> Result<()> {
        let Shape { vocabulary, width, .. } = self.settings.shape;
        let tokens = weights.slice(self.layout.tokens.matrix.clone())?;
        let positions = weights.slice(self.layout.positions.clone())?;
        let Activations { hidden, position: kept_position, .. } = &mut self.activations;
        let arguments = (token, position, vocabulary, width, tokens, positions, hidden, kept_position);
        // SAFETY: the buffers have the shape's sizes. `feed` has checked the position, and the kernel checks the token.
        unsafe { stream.launch(&self.kernels.embed, Launch::linear(width as usize, THREADS), arguments) }
    }

    /// From the embedded token to the next one. Nothing here depends on the position, so one graph serves them all.
    fn forward(&mut self, stream: &Stream, weights: Slice<'_, f32>, cache: &mut SliceMut<'_, f32>) -> Result<()> {
        let (shape, kernels, cublas) = (self.settings.shape, &self.kernels, self.cublas.as_mut());
        let mut pass = Pass { stream, shape, weights, kernels, cublas };
        let Activations { position, hidden, normalized, query_key_value, attended, expanded, logits, next_token } =
            &mut self.activations;

        for (index, layer) in (0..).zip(&self.layout.layers) {
            pass.normalize(&layer.attention_norm, hidden, normalized)?;
            pass.linear(&layer.query_key_value, normalized, Ending::Store, query_key_value)?;
            pass.attend(index, position, query_key_value, cache, attended)?;
            pass.linear(&layer.attention_out, attended, Ending::Accumulate, hidden)?;

            pass.normalize(&layer.perceptron_norm, hidden, normalized)?;
            pass.linear(&layer.expand, normalized, Ending::Gelu, expanded)?;
            pass.linear(&layer.contract, expanded, Ending::Accumulate, hidden)?;
        }
        pass.normalize(&self.layout.final_norm, hidden, normalized)?;
        pass.linear(&self.layout.tokens, normalized, Ending::Store, logits)?;
        pass.choose(logits, next_token)
    }
}

/// The operations of `Decoder::forward`, which gives each the activations that have the sizes of its tensors.
struct Pass<'a> {
    stream: &'a Stream,
    shape: Shape,
    weights: Slice<'a, f32>,
    kernels: &'a Kernels,
    cublas: Option<&'a mut CublasProducts>,
}

impl Pass<'_> {
    fn normalize(&self, norm: &Norm, input: &Buffer<f32>, output: &mut Buffer<f32>) -> Result<()> {
        let (gain, bias) = (self.weights.slice(norm.gain.clone())?, self.weights.slice(norm.bias.clone())?);
        let arguments = (self.shape.width, self.shape.epsilon, input, gain, bias, output);
        // SAFETY: each of the four has `width` elements.
        unsafe { self.stream.launch(&self.kernels.normalize, Launch::new(1, THREADS), arguments) }
    }

    fn linear(&mut self, linear: &Linear, input: &Buffer<f32>, ending: Ending, output: &mut Buffer<f32>) -> Result<()> {
        let Linear { inputs, outputs, .. } = *linear;
        let matrix = self.weights.slice(linear.matrix.clone())?;
        let bias = linear.bias.clone().map(|bias| self.weights.slice(bias)).transpose()?;
        if let Some(CublasProducts { cublas, products }) = &mut self.cublas {
            cublas.multiply(self.stream, matrix, input, products)?;
            let arguments = (outputs, &*products, bias, ending as u32, output);
            // SAFETY: each of the three has at least `outputs` elements.
            unsafe { self.stream.launch(&self.kernels.finish, Launch::linear(outputs as usize, THREADS), arguments) }
        } else {
            let launch = Launch::new(outputs.div_ceil(LINEAR_ROWS), LINEAR_THREADS);
            let arguments = (inputs, outputs, matrix, input, bias, ending as u32, output);
            // SAFETY: the input is as long as a row, and the bias and the output have an element for each row.
            unsafe { self.stream.launch(&self.kernels.linear, launch, arguments) }
        }
    }

    fn attend(
        &self,
        layer: u32,
        position: &Buffer<u32>,
        query_key_value: &Buffer<f32>,
        cache: &mut SliceMut<'_, f32>,
        output: &mut Buffer<f32>,
    ) -> Result<()> {
        let Shape { width, layers, heads, .. } = self.shape;
        let arguments = (width, layer, layers, position, query_key_value, SliceMut::from(cache), output);
        // SAFETY: before each pass, `feed` checks that the cache reaches the position that `embed` stores.
        unsafe { self.stream.launch(&self.kernels.attend, Launch::new(heads, THREADS), arguments) }
    }

    fn choose(&self, logits: &Buffer<f32>, token: &mut Buffer<u32>) -> Result<()> {
        let arguments = (self.shape.vocabulary, logits, token);
        // SAFETY: there is a logit for each token, and room for one token.
        unsafe { self.stream.launch(&self.kernels.choose, Launch::new(1, CHOOSE_THREADS), arguments) }
    }
}
