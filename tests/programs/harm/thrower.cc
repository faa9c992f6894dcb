#include <cstdio>

extern "C" void throw_it()
{
    throw 1;
}

extern "C" void catching(void (*work)())
{
    try {
        work();
    } catch (int) {
        puts("caught");
    }
}
