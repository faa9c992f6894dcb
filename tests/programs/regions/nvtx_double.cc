// A double of the NVTX functions in libtorch_python: local, called through pointers, and ending in a tail call.
extern "C" void GOMP_barrier();

static int nothing(const char *) { return -2; }
static int (*volatile tool)(const char *) = nothing;

extern "C" {
static int nvtxRangePushA(const char *name) { return tool(name); }
static int nvtxRangePop() { return tool(nullptr); }
}

static int (*volatile push)(const char *) = nvtxRangePushA;
static int (*volatile pop)() = nvtxRangePop;

__attribute__((noinline)) static void inner()
{
	push("inner");
	GOMP_barrier();
	pop();
	GOMP_barrier();
}

int main()
{
	for (int step = 0; step < 3; step++) {
		push("step");
		inner();
		inner();
		pop();
	}
}
