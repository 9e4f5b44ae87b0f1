# Installs and enters the conda environment of environment.yml. Sourced by ./dev, which sets $root.
#
# The environment and all caches lie in the user's cache folder, so that every clone shares them.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/hyperplan
prefix=$cache/env

# environment.yml without its comments, which are no reason to install anything.
wanted_packages() {
  sed -e 's/ *#.*//' -e '/^$/d' "$root/environment.yml"
}

# The receipt is written last, so an interrupted installation has none.
environment_is_current() {
  [[ -f $prefix/receipt && $(<"$prefix/receipt") == "$(wanted_packages)" ]]
}

# An initialised client is often a shell function, which only its variable reveals to a script.
find_conda_client() {
  local client
  for client in micromamba mamba "${MAMBA_EXE:-}" conda "${CONDA_EXE:-}"; do
    if command -v "$client"; then return; fi
  done
  fail "no conda client was found, and HyperPlan's compilers and libraries are conda packages." \
    "Install micromamba (a single file; it needs no root), mamba or conda, put it on PATH," \
    "and run this again. See https://mamba.readthedocs.io, under 'Micromamba Installation'."
}

install_environment() (
  local client
  client=$(find_conda_client) || exit
  mkdir -p "$cache"
  exec 9>"$cache/env.lock"
  flock 9
  if environment_is_current; then return; fi # another ./dev held the lock and did it

  # Starting afresh mends a half-installed environment and an outdated one alike. It is quick,
  # because the client keeps the packages that it has downloaded.
  echo "Installing environment.yml into $prefix. The first time takes a few minutes."
  rm -f "$prefix/receipt"
  rm -rf "$prefix"
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$client" env create --quiet --prefix "$prefix" --file "$root/environment.yml" ||
    fail "$client could not install environment.yml. Mend what it reports above, and run this again."
  wanted_packages >"$prefix/receipt"
)

enter_environment() {
  environment_is_current || install_environment >&2 </dev/null
  export CONDA_PREFIX=$prefix
  export PATH=$root/build/bin:$prefix/bin:$prefix/libexec/llvm:$PATH
  export PYTHONPATH=$root/tools/python${PYTHONPATH:+:$PYTHONPATH} PYTHONNOUSERSITE=1
  export MKL_INTERFACE_LAYER=LP64,GNU # as `conda activate` would
  # Keys that depend neither on the clone's folder nor on when the compiler was installed.
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$root CCACHE_COMPILERCHECK=content
}
