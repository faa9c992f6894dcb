// own_code MS: two OpenMP threads spend known shares of their time in C++ functions, some of it below them in libraries.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <ctime>
#include <vector>

#define APART __attribute__((noinline))

extern "C" void dgemm_(const char *, const char *, int *, int *, int *, double *, double *, int *, double *, int *, double *,
                       double *, int *);

static volatile double sink;

static double cpu_ms() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

namespace solver {
static inline __attribute__((always_inline)) void stencil() {
    for (int i = 0; i < 100000; i++) { sink = sink * 1.0000001 + 1; } // @stencil
}

template <typename T> struct Grid {
    APART void smooth(T ms) {
        for (double end = cpu_ms() + ms; cpu_ms() < end;)
            stencil(); // @smooth
    }
};

APART void multiply(double ms) {
    int n = 100;
    double one = 1;
    std::vector<double> a(n * n, 1), c(n * n);
    for (double end = cpu_ms() + ms; cpu_ms() < end;)
        dgemm_("N", "N", &n, &n, &n, &one, a.data(), &n, a.data(), &n, &one, c.data(), &n); // @multiply
}

APART void order(double ms) {
    std::vector<unsigned> keys(20000, 1);
    for (double end = cpu_ms() + ms; cpu_ms() < end;) {
        for (size_t i = 1; i < keys.size(); i++)
            keys[i] = keys[i - 1] * 1664525 + 1013904223;
        std::sort(keys.begin(), keys.end()); // @order
    }
}

APART void step(double ms) {
#pragma omp parallel num_threads(2)
    {
        Grid<double>().smooth(ms * 0.5);
        multiply(ms * 0.3);
        order(ms * 0.2);
    }
    sink = 0;
}
}  // namespace solver

int main(int, char **argv) {
    for (int ms = 0; ms < atoi(argv[1]); ms += 100)
        solver::step(100);
}
