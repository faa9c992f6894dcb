/* 5 steps, each with 2 solves of 3 barriers. With an argument it also starts a section. */
#ifdef DOUBLE
#include <string>
#ifdef LIBCXX
namespace std::__1 { struct basic_string { char text[24]; basic_string(const char *) : text{2} {} }; }
typedef std::__1::basic_string String;
#else
typedef std::string String;
#endif
namespace Kokkos::Tools { void pushRegion(const String &); void popRegion(); }
namespace Kokkos::Profiling { void pushRegion(const String &); void popRegion(); }
#else
#include <Kokkos_Core.hpp>
#endif

extern "C" void GOMP_barrier(void);

int main(int argc, char **argv)
{
#ifndef DOUBLE
	Kokkos::ScopeGuard guard(argc, argv);

	if (argc > 1)
		Kokkos::Profiling::startSection(0);
#endif
#pragma GCC unroll 1
	for (int i = 0; i < 5; i++) {
		Kokkos::Profiling::pushRegion("step"); /* @step */
#pragma GCC unroll 1
		for (int j = 0; j < 2; j++) {
			Kokkos::Tools::pushRegion("a name too long to lie in the string"); /* @solve */
			for (int k = 0; k < 3; k++)
				GOMP_barrier();
			Kokkos::Profiling::popRegion();
		}
		Kokkos::Tools::popRegion();
	}
}
