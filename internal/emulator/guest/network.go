package guest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
	"github.com/verbena-rdma/verbena/rdmanl"
)

// Link is an RDMA device and the network interface under it.
type Link struct {
	Device, Netdev string
	Addr, Addr6    netip.Addr // in a /24 and a /64
}

func link(device, netdev, addr, addr6 string) Link {
	return Link{device, netdev, netip.MustParseAddr(addr), netip.MustParseAddr(addr6)}
}

// The guest's links, all with addresses that are set aside for documentation.
var (
	// Main is there from the start, or else Card is.
	Main = link("rxe0", "net0", "192.0.2.1", "2001:db8::1")
	Card = link("mlx5_0", "eth0", "192.0.2.1", "2001:db8::1")
	// Spare is for tests that delete a device.
	Spare = link("rxe_spare", "spare0", "203.0.113.1", "2001:db8:2::1")
	// Pair is the two ends of a wire.
	Pair = [2]Link{
		link("rxe_a", "veth_a", "198.51.100.1", "2001:db8:1::1"),
		link("rxe_b", "veth_b", "198.51.100.2", "2001:db8:1::2"),
	}
)

// jumboMTU lets a device use its largest path MTU, 4096.
const jumboMTU = 9000

// scratch is a folder in the guest's memory that every user can write to.
const scratch = protocol.Run + "/scratch"

var errOutside = errors.New("this changes the machine, so it runs only in the guest")

// Setup makes the Main link or plugs the Card in and, if asked, starts the NFS server.
func Setup(ctx context.Context, nfs bool) error {
	if !Inside() {
		return errOutside
	}
	executable, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	err = errors.Join(
		os.Mkdir(scratch, 0), os.Chmod(scratch, os.ModeSticky|0o777),
		openPath(executable), openPath(dir),
		// Addresses work at once, and a wire's ends hear each other.
		sysctl("net/ipv6/conf/default/accept_dad", "0"),
		sysctl("net/ipv4/conf/all/accept_local", "1"),
		sysctl("net/ipv4/conf/all/arp_ignore", "1"),
		setUp("lo"),
	)
	if HasCard() {
		err = errors.Join(err, plugCard(ctx))
	} else {
		err = errors.Join(err, Main.Create())
	}
	if err == nil && nfs {
		err = setupNFS(ctx)
	}
	return err
}

// openPath lets every user of the guest reach a path. The change stays in the
// guest's overlay.
func openPath(path string) error {
	for ; path != "/"; path = filepath.Dir(path) {
		const readable = 0o055
		info, err := os.Stat(path)
		if err == nil && info.Mode()&readable != readable {
			err = os.Chmod(path, info.Mode()|readable)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func sysctl(name, value string) error { return os.WriteFile("/proc/sys/"+name, []byte(value), 0) }

// Create makes the link on an interface that leads nowhere.
func (l Link) Create() error {
	if !Inside() {
		return errOutside
	}
	if err := addDummy(l); err != nil {
		return fmt.Errorf("add %s: %w", l.Netdev, err)
	}
	return l.AddDevice()
}

// CreatePair makes the links of Pair, on the ends of a veth pair.
func CreatePair() error {
	if !Inside() {
		return errOutside
	}
	if err := addVeth(Pair[0], Pair[1]); err != nil {
		return fmt.Errorf("add %s: %w", Pair[0].Netdev, err)
	}
	return errors.Join(Pair[0].AddDevice(), Pair[1].AddDevice())
}

// removalLimit keeps a test that leaks a device from hanging in its cleanup.
const removalLimit = 30 * time.Second

// Remove deletes the devices that the links still have, and then the first
// one's interface, which takes the other end of a pair with it.
func Remove(links ...Link) error {
	for _, l := range links {
		done := make(chan error, 1)
		go func() { done <- l.DeleteDevice() }()
		select {
		case err := <-done:
			if err != nil && !errors.Is(err, rdmanl.ErrNotFound) {
				return err
			}
		case <-time.After(removalLimit):
			return fmt.Errorf("%s cannot be deleted, since it is still open", l.Device)
		}
	}
	return deleteNetdev(links[0].Netdev)
}

// AddDevice adds the rxe device to an interface that exists.
func (l Link) AddDevice() error {
	return change(func(conn *rdmanl.Conn) error { return conn.AddRXE(l.Device, l.Netdev) })
}

// DeleteDevice deletes the rxe device. It blocks until its users let go.
func (l Link) DeleteDevice() error {
	return change(func(conn *rdmanl.Conn) error { return conn.DeleteLink(l.Device) })
}

func change(do func(*rdmanl.Conn) error) error {
	if !Inside() {
		return errOutside
	}
	conn, err := rdmanl.Dial()
	if err != nil {
		return err
	}
	return errors.Join(do(conn), conn.Close())
}
