// A double for the runtime of Zed, a GPU platform that does not exist. With -DPROGRAM it is a program that misuses it.
#include <stddef.h>

int zedAlloc(size_t bytes);
int zedRelease(void);
int zedMove(size_t bytes);
int zedCanDo(void);
int zedRun(void);

#ifdef PROGRAM
int main(void) {
    for (int step = 0; step < 600; step++) {
        zedAlloc(64);
        zedMove(64);
        zedCanDo();
        zedRelease();
    }
    for (int attempt = 0; attempt < 3; attempt++) zedRun();
}
#else
static volatile size_t last_call;

int zedAlloc(size_t bytes) { last_call = bytes; return 0; }
int zedRelease(void) { last_call = 1; return 0; }
int zedMove(size_t bytes) { last_call = bytes + 2; return 0; }
int zedCanDo(void) { last_call = 3; return 1; }
int zedRun(void) { last_call = 4; return 2; }
#endif
