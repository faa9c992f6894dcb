// Prints the file offsets of a function, and of the return address of the call to it.
#include <cstdio>

extern "C" char __executable_start;

namespace solver {
__attribute__((noinline)) void step(int) { // @step
    std::printf("%td %td\n", (char *)step - &__executable_start, (char *)__builtin_return_address(0) - &__executable_start);
}
}

int main(int argc, char **) {
    solver::step(argc); // @call
    return 0;
}
