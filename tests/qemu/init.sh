#!/busybox sh
# The guest's first process. It makes the host's files its root, runs /run/exchange/job there, and powers off.
set -e
/busybox mkdir /bin /host
/busybox --install -s /bin
export PATH=/bin
for module in /modules/*; do
    insmod "$module"
done

mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 root /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t cgroup2 cgroup /host/sys/fs/cgroup
mount -t devtmpfs dev /host/dev
mount -t tmpfs -o mode=755 run /host/run
mkdir /host/dev/shm /host/dev/pts /host/run/exchange
mkdir -m 1777 /host/run/tmp
mount -t tmpfs shm /host/dev/shm
mount -t devpts pts /host/dev/pts
mount -t 9p -o trans=virtio,msize=512000 exchange /host/run/exchange
ln -s /proc/self/fd /host/dev/fd
cp /busybox /host/run/
ip link set lo up
hostname localhost

exec switch_root /host /run/busybox sh -c '
    /bin/sh /run/exchange/job </dev/null >/dev/ttyS1 2>&1
    echo $? >/run/exchange/status
    /run/busybox stty -F /dev/ttyS1 sane # waits for the output to drain
    /run/busybox poweroff -f'
