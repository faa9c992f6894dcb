#!/busybox sh
# The guest's first process. It makes a folder of the host its root, runs /run/exchange/job there, and powers off.
set -e
. /settings
/busybox mkdir /bin /host /new
/busybox --install -s /bin
export PATH=/bin
for module in /modules/*; do
    insmod "$module"
done

mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 root /host
mount -o bind "/host$root" /new
if [ "$root" != / ]; then
    mount -o bind "/host$checkout" /new/checkout
    mount -t tmpfs tmp /new/tmp
fi
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup /new/sys/fs/cgroup
mount -t devtmpfs dev /new/dev
mount -t tmpfs -o mode=755 run /new/run
mkdir /new/dev/shm /new/dev/pts /new/run/exchange
mkdir -m 1777 /new/run/tmp
mount -t tmpfs shm /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t 9p -o trans=virtio,msize=512000 exchange /new/run/exchange
mkdir -p /new/run/ebpf-trace/cache
mount -t 9p -o trans=virtio,msize=512000 cache /new/run/ebpf-trace/cache
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
[ "$root" = / ] || chroot /new /sbin/ldconfig -X -C /run/ld.so.cache
cp /busybox /new/run/
ip link set lo up
hostname localhost

exec switch_root /new /run/busybox sh -c "
    /bin/sh /run/exchange/job </dev/null >$output 2>&1
    echo \$? >/run/exchange/status
    /run/busybox stty -F $output sane # waits for the output to drain
    /run/busybox poweroff -f"
