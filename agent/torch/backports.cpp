// What code from a newer GCC and glibc calls, and glibc 2.28 and GCC 8's libstdc++ lack.
// `make dist` links this in, and fails with the symbol's name if one is missing.

#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <sstream>
#include <string>

// GCC 9
template std::ostringstream::basic_ostringstream();
template std::string::operator std::string_view() const noexcept;

namespace std {

// GCC 11
void __throw_bad_array_new_length() { throw bad_array_new_length(); }

// GCC 12
void __glibcxx_assert_fail(const char *file, int line, const char *, const char *condition) noexcept {
    fprintf(stderr, "%s:%d: assertion '%s' failed\n", file, line, condition);
    abort();
}

// GCC 13. Its <iostream> names this function, and leaves it to the library to construct `cout`.
// An older library does that only when an `Init` is constructed.
void ios_base_library_init() {}
[[gnu::init_priority(101)]] static ios_base::Init streams;

} // namespace std

// GCC 14
extern "C" void __cxa_call_terminate(void *exception) noexcept {
    if (exception) abi::__cxa_begin_catch(exception);
    std::terminate();
}

// These are hidden, so that the host's libraries keep their own glibc's.
extern "C" {

// glibc 2.32. Zero is always correct: reference counts are then atomic.
[[gnu::visibility("hidden")]] char __libc_single_threaded = 0;

// glibc 2.38, whose headers rename `strtol`. The new one differs only in reading a prefix "0b".
long c17_strtol(const char *, char **, int) noexcept asm("strtol");
[[gnu::visibility("hidden")]] long __isoc23_strtol(const char *text, char **end, int base) noexcept {
    return c17_strtol(text, end, base);
}
}
