package guest

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// detached keeps Ctrl-C from QEMU, and ends it when this process dies.
func detached() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// lockFile takes a lock that closing the file gives up.
func lockFile(ctx context.Context, path string) (*os.File, error) {
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	for ; ; time.Sleep(50 * time.Millisecond) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return file, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) || ctx.Err() != nil {
			return nil, errors.Join(ctx.Err(), os.NewSyscallError("flock", err), file.Close())
		}
	}
}

func mount(kind, target, options string) error {
	return os.NewSyscallError("mount "+target, unix.Mount(kind, target, kind, 0, options))
}

func addDummy(l Link) error {
	if err := netlink.LinkAdd(&netlink.Dummy{LinkAttrs: attributes(l)}); err != nil {
		return err
	}
	return l.configure()
}

func addVeth(a, b Link) error {
	veth := netlink.NewVeth(attributes(a))
	veth.PeerName = b.Netdev
	if err := netlink.LinkAdd(veth); err != nil {
		return err
	}
	return errors.Join(a.configure(), b.configure())
}

func attributes(l Link) netlink.LinkAttrs {
	attributes := netlink.NewLinkAttrs()
	attributes.Name = l.Netdev
	return attributes
}

func (l Link) configure() error {
	netdev, err := netlink.LinkByName(l.Netdev)
	if err != nil {
		return err
	}
	add := func(addr netip.Addr, bits int) error {
		network := &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(bits, addr.BitLen())}
		return netlink.AddrAdd(netdev, &netlink.Addr{IPNet: network, Flags: unix.IFA_F_NODAD})
	}
	return errors.Join(netlink.LinkSetMTU(netdev, jumboMTU), netlink.LinkSetUp(netdev), add(l.Addr, 24), add(l.Addr6, 64))
}

func withNetdev(name string, do func(netlink.Link) error) error {
	netdev, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	return do(netdev)
}

func setUp(name string) error        { return withNetdev(name, netlink.LinkSetUp) }
func deleteNetdev(name string) error { return withNetdev(name, netlink.LinkDel) }

// socketPair returns two blocking sockets that lead to each other.
func socketPair() (a, b *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "QEMU's socket"), os.NewFile(uintptr(fds[1]), "QEMU's socket"), nil
}
