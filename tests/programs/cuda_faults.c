/* A CUDA host program with the fault that its argument names, or its healthy twin.
 * With -DDOUBLE it is instead a test double of the driver, whose calls succeed and whose GPU is a clock. */
#include <stddef.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **arguments, void **extra);
int cuCtxSynchronize(void);
int cuStreamQuery(void *stream);
int cuMemAlloc_v2(size_t *address, size_t bytes);
int cuMemFree_v2(size_t address);
int cuMemcpyHtoD_v2(size_t to, const void *from, size_t bytes);

enum { NOT_READY = 600 };

#ifdef DOUBLE
#include <time.h>

static long idle_at_us;

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int cuInit(unsigned flags) { return usleep(flags); }

int cuModuleGetFunction(void **function, void *module, const char *name) { return !(*function = strdup(name)); }

/* The kernel runs for gx microseconds. */
int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **arguments, void **extra) {
    idle_at_us = now_us() + gx;
    return 0;
}

int cuCtxSynchronize(void) {
    long left_us = idle_at_us - now_us();
    return left_us > 0 ? usleep(left_us) : 0;
}

int cuStreamQuery(void *stream) { return now_us() < idle_at_us ? NOT_READY : 0; }

int cuMemAlloc_v2(size_t *address, size_t bytes) { return !(*address = now_us()); }

int cuMemFree_v2(size_t address) { return !now_us(); }

int cuMemcpyHtoD_v2(size_t to, const void *from, size_t bytes) { return !now_us(); }

#else

enum { STEPS = 10, STEP_US = 150000, PIECES = 100, PIECE_BYTES = 512 };

static char data[PIECES * PIECE_BYTES];

int main(int argc, char **argv) {
#define IS(name) (strcmp(argv[1], name) == 0)
    void *stencil = NULL;
    size_t buffer = 0;
    cuInit(0);
    cuModuleGetFunction(&stencil, NULL, "_Z7stencilPdi");
    cuMemAlloc_v2(&buffer, sizeof data);
    for (int step = 0; step < STEPS; step++) {
        for (int piece = 0; piece < PIECES; piece++) {
            size_t scratch = 0;
            if (IS("churn")) {
                cuMemAlloc_v2(&scratch, PIECE_BYTES); /* @churn */
                cuMemFree_v2(scratch);
            }
            if (IS("tiny"))
                cuMemcpyHtoD_v2(buffer + piece * PIECE_BYTES, data, PIECE_BYTES); /* @tiny */
        }
        cuMemcpyHtoD_v2(buffer, data, sizeof data);
        if (IS("starved"))
            usleep(STEP_US);
        cuLaunchKernel(stencil, IS("starved") ? 1 : STEP_US, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
        while (IS("polling") && cuStreamQuery(NULL) == NOT_READY)
            usleep(1000);
        cuCtxSynchronize();
    }
    cuMemFree_v2(buffer);
    return 0;
}
#endif
