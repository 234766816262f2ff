# Runs the cases of heap.c, in a mount namespace in which /proc describes a small machine.
# cluster-test runs this in the installed tree, $PREFIX, and $SOURCES is this directory.
set -ex
oshcc -Wall -Wextra -Werror "$SOURCES/heap.c" -o heap
echo 'MemAvailable: 1048576 kB' >meminfo && mount --bind meminfo /proc/meminfo
echo 0 >overcommit && mount --bind overcommit /proc/sys/vm/overcommit_memory

SHMEM_DEBUG=1 SHMEM_SYMMETRIC_SIZE=64M oshrun -np 2 ./heap limited 2>complaint
grep '1073741824 bytes cannot be met: SHMEM_SYMMETRIC_SIZE leaves 67108864' complaint
SMA_SYMMETRIC_SIZE=.0625gb ./heap limited
# The smallest limit holds for all.
oshrun -np 2 sh -c 'SHMEM_SYMMETRIC_SIZE=$((65536 + UNICOMM_JOB_RANK))k exec ./heap limited'
if SHMEM_SYMMETRIC_SIZE=64M oshrun -np 2 ./heap other-sizes 2>complaint; then exit 1; fi
grep disagree complaint

oshrun -np 2 ./heap doubling
SHMEM_SYMMETRIC_SIZE=300m oshrun -np 2 ./heap doubling
oshrun -np 3 ./heap untouched
echo 2 >overcommit
oshrun -np 2 ./heap strict
