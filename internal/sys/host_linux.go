package sys

import (
	"errors"
	"net/netip"
	"os"
	"unsafe"

	"github.com/mdlayher/netlink"
	rtnetlink "github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func (*hostKernel) Open(path string) (File, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return newHostFile(fd, path)
}

func (*hostKernel) Adopt(fd int, name string) (File, error) {
	// The netpoller only takes descriptors that are already non-blocking.
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("fcntl", err)
	}
	return newHostFile(fd, name)
}

func (*hostKernel) Netlink() (*netlink.Conn, error) {
	return netlink.Dial(unix.NETLINK_RDMA, nil)
}

func (*hostKernel) Route(peer netip.Addr) (Route, error) {
	routes, err := rtnetlink.RouteGetWithOptions(peer.AsSlice(), &rtnetlink.RouteGetOptions{Oif: peer.Zone()})
	if err != nil {
		return Route{}, err
	}
	if len(routes) == 0 {
		return Route{}, unix.ENETUNREACH
	}
	link, err := rtnetlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return Route{}, err
	}
	source, _ := netip.AddrFromSlice(routes[0].Src)
	return Route{Source: source.Unmap(), Interface: link.Attrs().Name, Ifindex: routes[0].LinkIndex}, nil
}

// Interfaces reads the addresses once. Package net reads them all for each interface.
func (*hostKernel) Interfaces() ([]Interface, error) {
	links, linkErr := rtnetlink.LinkList()
	networks, addrErr := rtnetlink.AddrList(nil, rtnetlink.FAMILY_ALL)
	// A list that changed while it was read is as good as one that changes just after.
	for _, err := range []error{linkErr, addrErr} {
		if err != nil && !errors.Is(err, rtnetlink.ErrDumpInterrupted) {
			return nil, err
		}
	}
	addrs := map[int][]netip.Addr{}
	for _, network := range networks {
		addr, _ := netip.AddrFromSlice(network.IP)
		addrs[network.LinkIndex] = append(addrs[network.LinkIndex], addr.Unmap())
	}
	all := make([]Interface, len(links))
	for i, link := range links {
		a := link.Attrs()
		all[i] = Interface{Index: a.Index, Name: a.Name, HardwareAddr: a.HardwareAddr, Addrs: addrs[a.Index]}
	}
	return all, nil
}

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
)

func mmap(fd int, offset int64, at unsafe.Pointer, length, protection, flags int) ([]byte, error) {
	start, err := unix.MmapPtr(fd, offset, at, uintptr(length), protection, flags)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	return unsafe.Slice((*byte)(start), length), nil
}

func (*hostKernel) MapAnonymous(length int) ([]byte, error) {
	return mmap(-1, 0, nil, length, readWrite, anonymous)
}

func (*hostKernel) Detach(mapping []byte) error {
	_, err := mmap(-1, 0, unsafe.Pointer(&mapping[0]), len(mapping), readWrite, anonymous|unix.MAP_FIXED)
	return err
}

func (*hostKernel) Unmap(mapping []byte) error {
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(&mapping[0]), uintptr(len(mapping))))
}

func (*hostKernel) LockLimit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > Unlimited || exemptFromLockLimit() {
		return Unlimited
	}
	return int64(limit.Cur)
}

// initialUserNamespace is the kernel's PROC_USER_INIT_INO.
const initialUserNamespace = 0xEFFFFFFD

// exemptFromLockLimit repeats the kernel's test in ib_umem_get: CAP_IPC_LOCK
// must be effective, and in the first user namespace.
func exemptFromLockLimit() bool {
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) != nil ||
		sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	var namespace unix.Stat_t
	return unix.Stat("/proc/self/ns/user", &namespace) != nil || namespace.Ino == initialUserNamespace
}
