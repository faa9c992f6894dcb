// Its error handler throws.
#include <stdexcept>

#include "failing_send.h"

static void on_error(MPI_Comm *, int *, ...)
{
    throw std::runtime_error("no such rank");
}

static void act()
{
    for (int i = 0; i < ROUNDS; i++) {
        try {
            failing_send();
        } catch (const std::exception &error) {
            printf("caught: %s\n", error.what());
        }
    }
}
