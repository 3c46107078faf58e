package guest

import (
	"context"
	"errors"
	"os"
	"time"
)

// Export is the folder that the guest's NFS server exports, and the root of
// its NFSv4 name space. It is in memory.
const Export = "/export"

const nfsControl = "/proc/fs/nfsd"

var nfsPrograms = []string{"rpcbind", "exportfs", "rpc.mountd", "rpc.nfsd"}

func setupNFS(ctx context.Context) error {
	err := errors.Join(
		os.MkdirAll(Export, 0o755), mount("tmpfs", Export, "size=75%"), mount("nfsd", nfsControl, ""),
		// The host's own exports and client records stay out of the guest.
		mount("tmpfs", "/var/lib/nfs", ""), os.Mkdir("/var/lib/nfs/v4recovery", 0o755),
		os.WriteFile("/var/lib/nfs/etab", nil, 0o644), os.WriteFile("/var/lib/nfs/rmtab", nil, 0o644),
		os.MkdirAll("/run/rpcbind", 0o755),
		// Left alone, nfsd shrinks its largest READ to suit a small machine.
		control("max_block_size", "1048576"),
	)
	if err != nil {
		return err
	}
	// Where nfsd can record its clients by itself, that is far quicker than the
	// helper program that it would start for each.
	_ = os.WriteFile("/sys/module/nfsd/parameters/cltrack_prog", []byte("/nonexistent"), 0)
	for _, command := range [][]string{
		{"rpcbind"},
		{"exportfs", "-i", "-o", "rw,insecure,no_root_squash,no_subtree_check,fsid=0", "*:" + Export},
		{"rpc.mountd"},
	} {
		if err := Tool(ctx, command[0], command[1:]...); err != nil {
			return err
		}
	}
	if err := StartNFS(ctx); err != nil {
		return err
	}
	return EndNFSGrace()
}

func control(name, value string) error {
	if !Inside() {
		return errOutside
	}
	return os.WriteFile(nfsControl+"/"+name, []byte(value+"\n"), 0)
}

// HasNFS tells whether Setup started the NFS server.
func HasNFS() bool {
	_, err := os.Stat(nfsControl + "/threads")
	return Inside() && err == nil
}

// StartNFS starts the server's threads, on TCP port 2049 and RDMA port 20049.
// Its lease and its grace period are the shortest that Linux allows.
func StartNFS(ctx context.Context) error {
	if !Inside() {
		return errOutside
	}
	return Tool(ctx, "rpc.nfsd", "--rdma=20049", "--grace-time=10", "--lease-time=10", "4")
}

// EndNFSGrace ends the grace period that follows StartNFS.
func EndNFSGrace() error {
	// The request fails once the period is over, and takes a moment before.
	err := control("v4_end_grace", "Y")
	for range 1500 {
		if ended, readErr := os.ReadFile(nfsControl + "/v4_end_grace"); readErr != nil || string(ended) == "Y\n" {
			return readErr
		}
		time.Sleep(20 * time.Millisecond)
	}
	return errors.Join(errors.New("nfsd's grace period does not end"), err)
}

// StopNFS closes the server's connections and forgets its clients.
func StopNFS() error { return control("threads", "0") }
