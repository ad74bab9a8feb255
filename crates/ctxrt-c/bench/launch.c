/* The rate of launches through libctxrt, beside the bare CUDA driver's.
 *
 *     cc -O2 launch.c $(pkg-config --cflags --libs ctxrt) -pthread -o launch
 *     ./launch tools/bench/kernels.ptx [ROUNDS]
 *
 * Each thread has a stream, and with ctxrt a context. It launches a one-block kernel with two numbers, two reads and a
 * write in a burst, and waits. The contenders take turns in each round, the best of the driver's two calls is the peer,
 * and every sum is checked.
 */
#define _POSIX_C_SOURCE 200809L
#include <ctxrt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WORDS = 64, BURST = 500, MAX_THREADS = 8, MAX_ROUNDS = 1001, X = 3, Y = 5 };
enum contender { CTXRT, PLAIN_DRIVER, EXTENDED_DRIVER, CONTENDERS };

/* CUlaunchConfig */
typedef struct launch_config {
    unsigned grid[3], block[3], shared_memory;
    void *stream, *attributes;
    unsigned attribute_count;
} launch_config;

static struct {
    int (*cuCtxSetCurrent)(void *);
    int (*cuModuleLoadData)(void **, const void *);
    int (*cuModuleGetFunction)(void **, void *, const char *);
    int (*cuStreamCreate)(void **, unsigned);
    int (*cuStreamSynchronize)(void *);
    int (*cuMemAlloc_v2)(uint64_t *, size_t);
    int (*cuMemsetD32Async)(uint64_t, unsigned, size_t, void *);
    int (*cuMemcpyDtoH_v2)(void *, uint64_t, size_t);
    int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                          void **);
    int (*cuLaunchKernelEx)(const launch_config *, void *, void **, void **);
} driver;

/* One thread's objects. The buffers are x, y and the sum. */
typedef struct launcher {
    ctxrt_stream *stream;
    ctxrt_kernel *kernel;
    ctxrt_buffer *buffers[3];
    void *raw_stream;
    uint64_t addresses[3];
    unsigned expected_sum, expected_raw_sum;
    double started[MAX_ROUNDS][CONTENDERS], ended[MAX_ROUNDS][CONTENDERS];
} launcher;

static launcher launchers[MAX_THREADS];
static ctxrt_device *device;
static void *primary_context, *raw_kernel;
static char ptx[1 << 16];
static int rounds = 201;
static pthread_barrier_t turn;

static void require(bool holds, const char *message) {
    if (holds) return;
    fprintf(stderr, "%s\n", message);
    exit(EXIT_FAILURE);
}

static void check(ctxrt_status status) {
    if (status != CTXRT_OK) require(false, ctxrt_last_error());
}

#define DRIVER(function, ...) require(driver.function(__VA_ARGS__) == 0, #function " failed")
#define LOAD(function) load(&driver.function, #function)

static void load(void *function, const char *name) {
    void *address;
    check(ctxrt_device_driver_symbol(device, name, &address));
    require(address, "this benchmark needs a CUDA driver");
    memcpy(function, &address, sizeof address);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void set_up_driver(void) {
    LOAD(cuCtxSetCurrent), LOAD(cuModuleLoadData), LOAD(cuModuleGetFunction), LOAD(cuStreamCreate);
    LOAD(cuStreamSynchronize), LOAD(cuMemAlloc_v2), LOAD(cuMemsetD32Async), LOAD(cuMemcpyDtoH_v2);
    LOAD(cuLaunchKernel), LOAD(cuLaunchKernelEx);
    ctxrt_context *shared;
    void *module;
    check(ctxrt_device_default_context(device, &shared));
    check(ctxrt_context_raw(shared, &primary_context));
    check(ctxrt_release(shared));
    DRIVER(cuCtxSetCurrent, primary_context);
    DRIVER(cuModuleLoadData, &module, ptx);
    DRIVER(cuModuleGetFunction, &raw_kernel, module, "accumulate");
}

static void set_up(launcher *own) {
    ctxrt_context *context;
    ctxrt_module *module;
    check(ctxrt_context_create(device, NULL, &context));
    check(ctxrt_context_default_stream(context, &own->stream));
    check(ctxrt_module_load(context, ptx, strlen(ptx), NULL, &module));
    check(ctxrt_module_kernel(module, "accumulate", &own->kernel));
    check(ctxrt_release(module));
    check(ctxrt_release(context));
    DRIVER(cuStreamCreate, &own->raw_stream, 1 /* non-blocking */);
    const unsigned values[3] = {X, Y, 0};
    for (int i = 0; i < 3; i++) {
        check(ctxrt_stream_zeros(own->stream, 4 * WORDS, &own->buffers[i]));
        check(ctxrt_stream_fill(own->stream, own->buffers[i], 0, 4 * WORDS, &values[i], 4));
        DRIVER(cuMemAlloc_v2, &own->addresses[i], 4 * WORDS);
        DRIVER(cuMemsetD32Async, own->addresses[i], values[i], WORDS, own->raw_stream);
    }
}

static void burst(launcher *own, enum contender contender, unsigned launches) {
    unsigned words = WORDS;
    for (unsigned scale = 0; scale < launches; scale++) {
        if (contender == CTXRT) {
            ctxrt_shape shape = ctxrt_linear(WORDS, WORDS);
            ctxrt_arg args[] = {ctxrt_value(&words, 4), ctxrt_value(&scale, 4), ctxrt_read(own->buffers[0]),
                                ctxrt_read(own->buffers[1]), ctxrt_write(own->buffers[2])};
            check(ctxrt_stream_launch(own->stream, own->kernel, &shape, args, 5));
            own->expected_sum += scale * X + Y;
            continue;
        }
        void *args[] = {&words, &scale, &own->addresses[0], &own->addresses[1], &own->addresses[2]};
        if (contender == PLAIN_DRIVER) {
            DRIVER(cuLaunchKernel, raw_kernel, 1, 1, 1, WORDS, 1, 1, 0, own->raw_stream, args, NULL);
        } else {
            launch_config config = {{1, 1, 1}, {WORDS, 1, 1}, 0, own->raw_stream, NULL, 0};
            DRIVER(cuLaunchKernelEx, &config, raw_kernel, args, NULL);
        }
        own->expected_raw_sum += scale * X + Y;
    }
    if (contender == CTXRT) {
        check(ctxrt_stream_synchronize(own->stream, CTXRT_FOREVER));
    } else {
        DRIVER(cuStreamSynchronize, own->raw_stream);
    }
}

static void *run(void *data) {
    launcher *own = data;
    for (int round = 0; round < rounds; round++) {
        for (int place = 0; place < CONTENDERS; place++) {
            enum contender contender = (round + place) % CONTENDERS;
            /* The driver's calls need a current context, and ctxrt's have none. */
            DRIVER(cuCtxSetCurrent, contender == CTXRT ? NULL : primary_context);
            burst(own, contender, 1);
            pthread_barrier_wait(&turn);
            own->started[round][contender] = now();
            burst(own, contender, BURST);
            own->ended[round][contender] = now();
            pthread_barrier_wait(&turn);
        }
    }
    unsigned sum[WORDS], raw_sum[WORDS];
    check(ctxrt_stream_download(own->stream, sum, own->buffers[2], 0, sizeof sum));
    DRIVER(cuCtxSetCurrent, primary_context);
    DRIVER(cuMemcpyDtoH_v2, raw_sum, own->addresses[2], sizeof raw_sum);
    for (int i = 0; i < WORDS; i++) {
        require(sum[i] == own->expected_sum && raw_sum[i] == own->expected_raw_sum, "a sum is wrong");
    }
    return NULL;
}

static int compare(const void *one, const void *other) {
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

/* A contender's launches a second in one round. */
static double rate(enum contender contender, int threads, int round) {
    double start = launchers[0].started[round][contender], end = start;
    for (const launcher *own = launchers; own < launchers + threads; own++) {
        if (own->started[round][contender] < start) start = own->started[round][contender];
        if (own->ended[round][contender] > end) end = own->ended[round][contender];
    }
    return threads * BURST / (end - start);
}

/* Prints the median and the quartiles of a contender's rate, and returns the median. */
static double report(const char *name, enum contender contender, int threads) {
    double rates[MAX_ROUNDS];
    for (int round = 0; round < rounds; round++) rates[round] = rate(contender, threads, round);
    qsort(rates, (size_t)rounds, sizeof *rates, compare);
    printf("  %-20s %8.0f a second (quartiles %.0f to %.0f)\n", name, rates[rounds / 2], rates[rounds / 4],
           rates[3 * rounds / 4]);
    return rates[rounds / 2];
}

/* A core's speed drifts during a run, so each round has a ratio of its own. */
static void report_speed(enum contender peer, int threads) {
    double ratios[MAX_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        ratios[round] = rate(CTXRT, threads, round) / rate(peer, threads, round);
    }
    qsort(ratios, (size_t)rounds, sizeof *ratios, compare);
    printf("  ctxrt's speed: %.3fx (quartiles %.3f to %.3f)\n", ratios[rounds / 2], ratios[rounds / 4],
           ratios[3 * rounds / 4]);
}

static void measure(int threads) {
    pthread_t running[MAX_THREADS];
    pthread_barrier_init(&turn, NULL, (unsigned)threads);
    for (int i = 0; i < threads; i++) require(pthread_create(&running[i], NULL, run, &launchers[i]) == 0, "no thread");
    for (int i = 0; i < threads; i++) pthread_join(running[i], NULL);
    pthread_barrier_destroy(&turn);

    printf("Threads: %d, rounds: %d\n", threads, rounds);
    report("ctxrt_stream_launch", CTXRT, threads);
    double plain = report("cuLaunchKernel", PLAIN_DRIVER, threads);
    double extended = report("cuLaunchKernelEx", EXTENDED_DRIVER, threads);
    report_speed(plain > extended ? PLAIN_DRIVER : EXTENDED_DRIVER, threads);
}

int main(int argc, char **argv) {
    if (argc == 3) rounds = atoi(argv[2]);
    require((argc == 2 || argc == 3) && rounds > 0 && rounds <= MAX_ROUNDS, "usage: launch KERNELS.ptx [1 to 1001]");
    FILE *file = fopen(argv[1], "r");
    require(file && fread(ptx, 1, sizeof ptx - 1, file) > 0 && feof(file), "the PTX file cannot be read");
    fclose(file);

    ctxrt_device_info info = {.size = sizeof info};
    check(ctxrt_device_best(&device));
    check(ctxrt_device_describe(device, &info));
    printf("%s, bursts of %d launches\n", info.name, BURST);
    set_up_driver();
    for (int i = 0; i < MAX_THREADS; i++) set_up(&launchers[i]);
    measure(1);
    rounds = (rounds + 3) / 4; /* each takes longer */
    measure(MAX_THREADS);
    return EXIT_SUCCESS;
}
