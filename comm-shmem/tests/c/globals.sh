# Builds globals.c in several ways. No write may be lost, and no child may share its parent's variables.
# cluster-test runs this in the installed tree, $PREFIX, and $SOURCES is this directory.
set -ex
flags="-Wall -Wextra -Werror -pthread -Iinclude"
fails() {
    text=$1 && shift
    if "$@" >complaint 2>&1; then exit 1; fi
    grep -- "$text" complaint
}

# Another library's constructor starts the writer, whichever comes first on the command line.
cc $flags -shared -fPIC "$SOURCES/writer.c" -o libwriter.so
writer="-L. -Wl,-rpath,\$ORIGIN,--no-as-needed -lwriter"
oshcc $flags "$SOURCES/globals.c" $writer -o writer-first
oshcc $flags "$SOURCES/globals.c" -L"$PREFIX/lib" -lunicomm_shmem $writer -o writer-last
oshcc $flags "$SOURCES/globals.c" -static-libshmem $writer -o writer-archive
for program in writer-first writer-last writer-archive; do oshrun -np 2 ./$program plain; done

oshcc $flags "$SOURCES/globals.c" -o plain
oshrun -np 2 ./plain bypasses-handlers
./plain closes
./plain forks-first
# This executable has its own memcpy and mmap, which use its variables.
oshcc $flags "$SOURCES/globals.c" -fsanitize=address -static-libasan -o sanitized
ASAN_OPTIONS=detect_leaks=0 oshrun -np 2 ./sanitized forks

oshcc $flags "$SOURCES/globals.c" -Wl,--build-id=0x01 -o other0
oshcc $flags "$SOURCES/globals.c" -Wl,--build-id=0x02 -o other1
oshrun -np 2 sh -c 'exec ./other$UNICOMM_JOB_RANK heap-only'
fails 'different executables' oshrun -np 2 sh -c 'exec ./other$UNICOMM_JOB_RANK plain'

export LD_LIBRARY_PATH="$PREFIX/lib"
cc $flags -DLOADS "$SOURCES/globals.c" -ldl -o loads
cc $flags -DLOADS "$SOURCES/globals.c" -ldl $writer -o loads-late
oshrun -np 2 ./loads older-handler
oshrun -np 2 ./loads-late heap-only
fails 'lost the writes of another thread; link the executable' oshrun -np 2 ./loads-late plain

oshcc $flags -static "$SOURCES/globals.c" "$SOURCES/writer.c" -o static 2>warnings
oshrun -np 2 ./static spawns
UNICOMM_RANKS=2 ./static plain
fails 'fork on PE .: a program that was linked with -static cannot fork' oshrun -np 2 ./static forks
