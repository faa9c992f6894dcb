/* A double of Kokkos's two layers, for the builds that Debian's library does not show: unoptimised, inlined and libc++'s. */
#include <string>

#ifdef LIBCXX
namespace std::__1 { struct basic_string { char text[24]; }; }
typedef std::__1::basic_string String;
#else
typedef std::string String;
#endif

static void (*volatile tool)(const void *);

namespace Kokkos::Tools {
void pushRegion(const String &name) { if (tool) tool(&name); }
void popRegion() { if (tool) tool(nullptr); }
}

namespace Kokkos::Profiling {
void pushRegion(const String &name) { Tools::pushRegion(name); }
void popRegion() { Tools::popRegion(); }
}
