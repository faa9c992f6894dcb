// Its error handler is Go code that grows its stack, and collects garbage while another goroutine never yields.
// Only Go's own SIGURG can stop that one, so the program hangs if a tracer swallows the signal.
package main

/*
#define OWN_MAIN
#include "failing_send.h"

void inGo(void);

static void on_error(MPI_Comm *comm, int *code, ...) { inGo(); }

static void act(void)
{
	for (int i = 0; i < ROUNDS; i++)
		printf("failed: %d\n", failing_send() != MPI_SUCCESS);
}
*/
import "C"

import (
	"os"
	"runtime"
	"sync/atomic"
)

func deep(levels int) int {
	if levels == 0 {
		return 0
	}
	return deep(levels-1) + 1
}

//export inGo
func inGo() {
	var started, stop int32
	go func() {
		for atomic.StoreInt32(&started, 1); atomic.LoadInt32(&stop) == 0; {
		}
	}()
	for atomic.LoadInt32(&started) == 0 {
		runtime.Gosched()
	}
	deep(10000)
	runtime.GC()
	atomic.StoreInt32(&stop, 1)
}

func main() {
	os.Exit(int(C.play()))
}
