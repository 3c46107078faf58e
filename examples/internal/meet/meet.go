// Package meet is the part of the examples that is not RDMA: two programs find
// each other over TCP, to swap the numbers that their queue pairs need.
package meet

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/signal"

	"github.com/verbena-rdma/verbena/internal/transport/hostport"
	"github.com/verbena-rdma/verbena/uverbs"
)

const defaultPort = 18515

// Peer is one side's view of the other.
type Peer struct {
	// Server tells whether this side is the one that listened.
	Server bool
	// IP is the other side's address.
	IP netip.Addr

	conn    net.Conn
	decoder *json.Decoder
}

// Swap sends ours, and waits for theirs.
func (p *Peer) Swap(ours, theirs any) error {
	if err := json.NewEncoder(p.conn).Encode(ours); err != nil {
		return err
	}
	if err := p.decoder.Decode(theirs); err != nil {
		return fmt.Errorf("hearing from the peer: %w", err)
	}
	return nil
}

// Sync returns once the other side has called it too.
func (p *Peer) Sync() error { return p.Swap(true, new(bool)) }

// Example is one side of an example.
type Example func(ctx context.Context, device *uverbs.Device, peer *Peer, out io.Writer) error

// Main runs an example as its command line says.
func Main(example Example) {
	device := flag.String("device", "", "RDMA device (default: the first usable one)")
	listen := flag.Bool("listen", false, "be the server")
	flag.Parse()
	if flag.NArg() > 1 || flag.NArg() == 0 && !*listen {
		fmt.Fprintf(os.Stderr, "usage: %s [-device NAME] -listen [ADDR][:PORT]\n       %[1]s [-device NAME] HOST[:PORT]\n", os.Args[0])
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := Run(ctx, example, *device, flag.Arg(0), *listen, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Run opens the device, meets the peer at the address, and runs the example.
func Run(ctx context.Context, example Example, deviceName, address string, listen bool, out io.Writer) error {
	device, err := uverbs.Open(deviceName)
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }() // and with it, all that the example made
	conn, err := connect(ctx, address, listen, out)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	ip := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
	return example(ctx, device, &Peer{Server: listen, IP: ip, conn: conn, decoder: json.NewDecoder(conn)}, out)
}

func connect(ctx context.Context, address string, listen bool, out io.Writer) (net.Conn, error) {
	host, port, err := hostport.Split(address, defaultPort)
	if err != nil {
		return nil, err
	}
	address = hostport.Join(host, port)
	if !listen {
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	defer func() { _ = listener.Close() }()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	if _, err := fmt.Fprintln(out, "listening on", listener.Addr()); err != nil {
		return nil, err
	}
	return listener.Accept()
}
