# Configures and builds in build/. Sourced by ./dev after environment.sh.

toolchain=$prefix/bin/x86_64-conda-linux-gnu
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# What CMake's cache depends on but cannot notice.
configuration() {
  printf '%s\n' "$root" "$prefix"
  wanted_packages
}

configure_if_needed() {
  if [[ -f build.ninja && -f receipt && $(<receipt) == "$(configuration)" ]]; then return; fi
  cmake --fresh -S "$root" -B . -G Ninja --log-level=WARNING \
    -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_BUILD_RPATH="$prefix/lib" \
    -DCMAKE_C_COMPILER="$toolchain-gcc" -DCMAKE_CXX_COMPILER="$toolchain-g++" \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_LINKER_TYPE=LLD
  configuration >receipt
}

# build [TARGET...]. Two runs of Ninja in one folder would corrupt it, so they take turns.
build() (
  mkdir -p "$root/build"
  cd "$root/build"
  exec 9>.lock
  flock 9
  configure_if_needed
  ninja -j "$jobs" -k 0 "$@"
)

# Builds what users run, without the tests. Leaves standard input and output to the command that
# follows, and says nothing if all is up to date.
build_tools() {
  build tools/all </dev/null | sed -u '/^ninja: no work to do/d' >&2
}
