#!/usr/bin/env bash
# Unpacks Debian packages, and the dependencies the system lacks, into TREE/root without
# privileges. Packages unpacked by earlier calls stay. setup.sh exports the matching environment.
#
#   unpack-packages.sh TREE PACKAGE...
set -euo pipefail
shopt -s nullglob

if (($# < 2)); then
  echo "usage: $0 TREE PACKAGE..." >&2
  exit 2
fi
tree=$(realpath -m -- "$1")
shift
root=$tree/root
stage=$tree/stage
arch=$HOSTTYPE-$OSTYPE

is_unpacked() {
  local name
  for name in "$@"; do
    grep -qsxF -- "$name" "$root/packages" || return 1
  done
}

download() {
  mkdir -p "$tree/apt/lists/partial" "$tree"/apt/{archives,empty}/partial
  # The system's update hooks write to places that need root.
  printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$tree/apt/conf"
  local apt=(apt-get -q -c "$tree/apt/conf" -o Debug::NoLocking=true
    -o "Dir::State::lists=$tree/apt/lists" -o "Dir::Cache=$tree/apt" -o Dir::Cache::archives=archives)
  # One broken third-party source fails the update, yet the packages may be available.
  "${apt[@]}" update || echo "mpx: apt-get update failed; trying the package lists at hand"
  "${apt[@]}" install -y --download-only --no-install-recommends "$@"
  # The cache may also hold superseded versions; with an empty one, apt names just the wanted files.
  "${apt[@]}" -qq -o Dir::Cache::archives=empty install --print-uris --no-install-recommends "$@" |
    cut -d ' ' -f 2 >"$tree/apt/wanted"
}

extract() {
  # libc6-dev can pull in a newer libc6, which must not be mixed with the system's loader.
  grep -vE '^(libc6|libc-bin)_' "$tree/apt/wanted" |
    xargs -P "$(nproc)" -I{} dpkg -x "$tree/apt/archives/{}" "$stage"
  # GCC looks for its parts next to its driver, and the system may hold some of them.
  if [[ -d /usr/lib/gcc && -d $stage/usr/lib/gcc ]]; then
    cp -rsn /usr/lib/gcc "$stage/usr/lib/"
  fi
}

# A link's target may be unpacked or on the system, whether the link is absolute or relative.
repair_links() {
  local link target
  while IFS= read -r -d '' link && IFS= read -r -d '' target; do
    [[ $target == /* ]] || target=$(realpath -ms "${link%/*}/$target")
    target=${target#"$stage"}
    if [[ $stage$target != "$link" && (-e $stage$target || -L $stage$target) ]]; then
      ln -sfn "$(realpath -ms --relative-to="${link%/*}" "$stage$target")" "$link"
    else
      ln -sfn "$target" "$link"
    fi
  done < <(find "$stage" -type l \( -lname '/*' -o -xtype l \) -printf '%p\0%l\0')
}

# alternative LINK TARGET: stands in for update-alternatives, which only installation runs.
alternative() {
  [[ ! -e $stage/usr/$2 ]] || ln -sfnr "$stage/usr/$2" "$stage/usr/$1"
}

add_alternatives() {
  local name
  alternative bin/cc bin/gcc
  alternative bin/c++ bin/g++
  for name in mpicc mpicxx mpic++ mpirun mpiexec; do
    alternative "bin/$name" "bin/$name.openmpi"
  done
  alternative "lib/$arch/libmpi.so" "lib/$arch/openmpi/lib/libmpi.so"
  for name in "$stage"/usr/lib/libpsm1/libpsm_infinipath.so.*; do
    alternative "lib/$arch/libpsm_infinipath.so.1" "${name#"$stage/usr/"}"
  done
}

relocate_text_files() {
  local file
  # Given bare names, glibc's linker scripts find each file wherever it is on the library path.
  for file in "$stage/usr/lib/$arch"/lib{c.so,m.so,m.a}; do
    if grep -qsI 'GNU ld script' "$file"; then
      sed -i -E 's| /[^ ]+/| |g' "$file"
    fi
  done
  for file in "$stage"/usr/{"lib/$arch",share}/pkgconfig/*.pc; do
    [[ -e $file ]] || continue
    sed -i -E "s#(=|-I|-L)/usr#\1\${pcfiledir}/$(realpath --relative-to="${file%/*}" "$stage/usr")#g" "$file"
  done
}

is_unpacked "$@" && exit 0
mkdir -p "$tree"
echo '*' >"$tree/.gitignore"
# Two scripts may start at once; the one that waits may then find its work done.
exec 9>"$tree/lock"
flock 9
is_unpacked "$@" && exit 0

echo "mpx: unpacking into $root: $*"
packages=()
[[ ! -f $root/packages ]] || mapfile -t packages <"$root/packages"
packages+=("$@")
download "${packages[@]}"

# The tree gets its final name only when it is whole, so an interrupted run never looks complete.
rm -rf "$stage" "$tree/old"
mkdir "$stage"
extract
repair_links
add_alternatives
relocate_text_files
printf '%s\n' "${packages[@]}" | sort -u >"$stage/packages"
[[ ! -d $root ]] || mv "$root" "$tree/old"
mv "$stage" "$root"
rm -rf "$tree/old"
