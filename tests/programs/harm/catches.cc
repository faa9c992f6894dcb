// Throws and catches inside OpenMP regions, as the standard allows, and outside them.
#include <cstdio>

__attribute__((noipa)) static void fail()
{
    throw 1;
}

int main()
{
    int caught = 0;
    for (int i = 0; i < 10; i++) {
        try {
#pragma omp parallel num_threads(2) reduction(+ : caught)
            try {
                fail();
            } catch (int one) {
                caught += one;
            }
            fail();
        } catch (int one) {
            caught += one;
        }
    }
    printf("%d\n", caught);
}
