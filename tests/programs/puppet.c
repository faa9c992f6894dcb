// Does what each line of its input says and answers with a number, so that a test knows the state it is in.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

static void answer(long number) {
    printf("%ld\n", number);
    fflush(stdout);
}

static void *idle(void *filtered) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    if (filtered) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow});
    }
    answer(gettid());
    for (;;) pause();
}

static void move_to(int cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

// `address` may be NULL.
static long map(const char *path, int protection, void *address) {
    int fd = open(path, O_RDONLY);
    address = mmap(address, 4096, protection, MAP_PRIVATE | (address ? MAP_FIXED : 0), fd, 0);
    close(fd);
    return (long)address;
}

// Commands end in a NUL, so that a path may hold a newline.
static void *obey(void *main_thread) {
    char *line = NULL;
    size_t size;
    void *last = NULL;
    pthread_t thread;
    if (main_thread) pthread_join((pthread_t)main_thread, NULL);
    answer(gettid());
    while (getdelim(&line, &size, 0, stdin) > 0) {
        char *rest = line, *verb = strsep(&rest, " ");
        if (!strcmp(verb, "code")) answer((long)(last = (void *)map(rest, PROT_READ | PROT_EXEC, NULL)));
        else if (!strcmp(verb, "data")) answer(map(rest, PROT_READ, NULL));
        else if (!strcmp(verb, "replace")) answer(map(rest, PROT_READ | PROT_EXEC, last));
        else if (!strcmp(verb, "unmap")) answer(munmap(last, 4096));
        else if (!strcmp(verb, "jit")) answer((long)mmap(NULL, 4096, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        else if (!strcmp(verb, "name")) answer(prctl(PR_SET_NAME, rest));
        else if (!strcmp(verb, "setuid")) answer(setgid(atoi(rest)) || setuid(atoi(rest)));
        else if (!strcmp(verb, "cpu")) move_to(atoi(rest)), answer(0);
        else if (!strcmp(verb, "thread")) pthread_create(&thread, NULL, idle, NULL);
        else if (!strcmp(verb, "seccomp")) pthread_create(&thread, NULL, idle, "");
        else if (!strcmp(verb, "retire")) {
            pthread_create(&thread, NULL, obey, (void *)pthread_self());
            pthread_exit(NULL);
        } else if (!strcmp(verb, "fork")) {
            pid_t child = fork();
            if (!child) prctl(PR_SET_PDEATHSIG, SIGKILL), idle(NULL);
        } else abort();
    }
    exit(0);
}

int main(void) { obey(NULL); }
