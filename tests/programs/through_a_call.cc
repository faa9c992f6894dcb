// Leaves or looks through a call in progress, in the way that argv[1] names, once a line arrives on stdin.
#include <execinfo.h>
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <string>

extern "C" __attribute__((noipa)) int probed(void (*callback)())
{
    callback();
    return 1;
}

struct Cleanup {
    ~Cleanup() { puts("cleaned up"); }
};

static jmp_buf landing;
static ucontext_t first, second;
static char stack[1 << 16];

static void *cancelled(void *)
{
    Cleanup cleanup;
    probed([] {
        pthread_cancel(pthread_self());
        pthread_testcancel();
    });
    return nullptr;
}

static void coroutine()
{
    probed([] { swapcontext(&second, &first); });
    puts("second returned");
}

int main(int, char **argv)
{
    std::string way = argv[1];
    puts("ready");
    fflush(stdout);
    getchar();
    if (way == "throw") {
        try {
            probed([] { throw 1; });
        } catch (int) {
            puts("caught");
        }
    } else if (way == "longjmp") {
        probed([] {
            for (volatile int turn = 0; turn < 200; turn = turn + 1)
                if (!setjmp(landing))
                    probed([] { longjmp(landing, 1); });
        });
    } else if (way == "cancel") {
        pthread_t thread;
        pthread_create(&thread, nullptr, cancelled, nullptr);
        pthread_join(thread, nullptr);
    } else if (way == "backtrace") {
        probed([] {
            void *frames[64];
            printf("%d frames\n", backtrace(frames, 64));
        });
    } else if (way == "ucontext") {
        getcontext(&second);
        second.uc_stack = {stack, 0, sizeof stack};
        second.uc_link = &first;
        makecontext(&second, coroutine, 0);
        probed([] { swapcontext(&first, &second); });
        puts("first returned");
        swapcontext(&first, &second);
    }
    puts("done");
}
