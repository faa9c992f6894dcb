/* A test double for PyTorch's wait for a collective, with a sync inside it. */
#include <chrono>

extern "C" int cuStreamSynchronize(void *);

namespace c10d::ProcessGroupNCCL {
struct WorkNCCL {
	bool wait(std::chrono::milliseconds);
};

__attribute__((noipa)) bool WorkNCCL::wait(std::chrono::milliseconds) { return !cuStreamSynchronize(nullptr); }
}

extern "C" int wait_in_torch(void *) { return !c10d::ProcessGroupNCCL::WorkNCCL().wait({}); }
