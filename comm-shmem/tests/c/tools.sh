# The example, with oshc++, pkg-config, oshrun and the standard's variables.
# cluster-test runs this in the installed tree, $PREFIX, and $SOURCES is this directory.
set -ex
oshcc -c "$SOURCES/../../../examples/pi.c" -o pi.o
eval "cc pi.o $(PKG_CONFIG_PATH=lib/pkgconfig pkg-config --cflags --libs unicomm-shmem) -o pi"
oshrun -np 3 ./pi | grep 'pi is about 3.14, from 3 PEs'
SHMEM_INFO=1 SMA_SYMMETRIC_SIZE=.5gb oshrun -n 2 ./pi | grep -c 'SHMEM_SYMMETRIC_SIZE (".5gb")' | grep -x 1
if SHMEM_SYMMETRIC_SIZE=lots ./pi 2>complaint; then exit 1; fi
grep 'shmem_init on PE 0: .*SHMEM_SYMMETRIC_SIZE.*lots' complaint
oshrun -x A=-np -np 1 sh -c 'test "$A $1" = "-np -np"' sh -np
oshc++ -Wall -Werror "$SOURCES/overloads.cpp" -o overloads
oshrun -np 2 ./overloads | grep -c passed | grep -x 2
