// Nfsserver serves a folder to NFSv3 clients over RDMA. The NFS server is
// github.com/willscott/go-nfs, unmodified: it only gets another net.Listener.
//
//	nfsserver 192.0.2.1 /srv/data
//	mount -t nfs -o vers=3,proto=rdma,port=20049,mountproto=tcp,mountport=20048,nolock,noacl 192.0.2.1:/ /mnt
//
// Whoever reaches the address acts, within the folder, as the user who runs this.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/rpcrdma"
	nfs "github.com/willscott/go-nfs"
)

const (
	mountPort = 20048
	// shutdownGrace is how long the calls in progress get after Ctrl-C.
	shutdownGrace = 10 * time.Second

	usage = `usage: nfsserver ADDR DIR

Serves DIR over NFSv3: RDMA on port 20049 of ADDR, and MOUNT on TCP port 20048.
Any client that reaches ADDR can read and write DIR with this user's rights.`
)

func main() {
	if len(os.Args) != 3 || os.Args[1] == "" || strings.HasPrefix(os.Args[1], "-") {
		fmt.Fprintln(os.Stderr, usage)
		os.Exit(2)
	}
	logTo(os.Stderr)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends the process at once
	if err := run(ctx, os.Args[1], os.Args[2], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "nfsserver:", err)
		os.Exit(1)
	}
}

// logTo quotes what go-nfs logs, since clients' file names may hold terminal codes.
func logTo(w io.Writer) { slog.SetDefault(slog.New(slog.NewTextHandler(w, nil))) }

func run(ctx context.Context, address, dir string, out io.Writer) error {
	files, err := openFolder(dir)
	if err != nil {
		return err
	}
	defer files.root.Close()

	rdma, err := rpcrdma.ListenStream(ctx, address, rpcrdma.NFS3, nil)
	if err != nil {
		return err
	}
	// Clients find the root's handle with MOUNT, which exists only on TCP.
	local := rdma.Addr().(*net.TCPAddr)
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: local.IP, Zone: local.Zone, Port: mountPort})
	if err != nil {
		return errors.Join(err, rdma.Close())
	}
	defer tcp.Close()

	handler := newExport(files)
	lost := make(chan error, 2)
	go func() { lost <- nfs.Serve(rdma, handler) }()
	go func() { lost <- nfs.Serve(tcp, handler) }()
	fmt.Fprintf(out, "serving %q on %s. Mount it with\n", dir, local)
	fmt.Fprintf(out, "  mount -t nfs -o vers=3,proto=rdma%[1]s,port=%[2]d,mountproto=tcp%[1]s,mountport=%[3]d,nolock,noacl %[4]s/ /mnt\n",
		family(local.IP), local.Port, mountPort, net.JoinHostPort(local.IP.String(), ""))

	select {
	case err = <-lost:
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()
	return errors.Join(err, rdma.Shutdown(grace))
}

// family is the suffix of a transport's name in mount options.
func family(ip net.IP) string {
	if ip.To4() == nil {
		return "6"
	}
	return ""
}
