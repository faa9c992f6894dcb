/* Threads in the system calls that a careless debugger disturbs, and one that signals itself without a break.
 * When its input ends, it prints how many calls failed or ended short, and how many signals were lost. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "asleep.h"

static atomic_int disturbed, lost, handled, newest;
static int pair[2];

static void *in_epoll(void *timeout_ms) {
    struct epoll_event event;
    newest = gettid();
    for (int fd = epoll_create1(0);;) disturbed += epoll_wait(fd, &event, 1, (long)timeout_ms) != 0;
}

static void *in_sigtimedwait(void *unused) {
    sigset_t none;
    sigemptyset(&none);
    newest = gettid();
    for (struct timespec hour = {3600, 0};; disturbed++) sigtimedwait(&none, NULL, &hour);
    return unused;
}

static void *in_half_a_transfer(void *unused) {
    newest = gettid();
    for (char bytes[2];; disturbed++) recv(pair[0], bytes, 2, MSG_WAITALL);
    return unused;
}

static void count(int number) { handled += number == SIGUSR1; }

static void *signalling(void *unused) {
    for (;;) {
        int before = handled;
        raise(SIGUSR1);
        lost += handled == before;
    }
    return unused;
}

static void start_waiting(void *(*body)(void *), void *argument) {
    pthread_t thread;
    newest = 0;
    pthread_create(&thread, NULL, body, argument);
    while (!newest) usleep(1000);
    await_asleep(newest);
}

int main(void) {
    pthread_t thread;
    signal(SIGUSR1, count);
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) || write(pair[1], "x", 1) != 1) return 1;
    start_waiting(in_epoll, (void *)-1);
    start_waiting(in_epoll, (void *)1);
    start_waiting(in_sigtimedwait, NULL);
    start_waiting(in_half_a_transfer, NULL);
    pthread_create(&thread, NULL, signalling, NULL);
    while (!handled) usleep(1000);
    puts("set");
    fflush(stdout);
    getchar();
    printf("%d %d\n", disturbed, lost);
    return 0;
}
