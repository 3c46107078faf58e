package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func init() {
	register(suite{
		name: "nfs",
		about: "nfs4 and nfscp against the kernel's client, both over RDMA to the same nfsd, with files in memory.\n" +
			"Commands are timed whole, with their start and nfscp's session, but not the kernel's mount.",
		rounds: 7,
		guest:  guest.RXE,
		run:    runNFS,
	})
}

const (
	nfsFileSize  = 128 << 20
	nfsTreeFiles = 500
	nfsSmallRead = 4096
)

// nfsRig is a kernel mount of the export, and a local directory. Both sides hold
// "file" and "tree".
type nfsRig struct{ mount, local string }

func runNFS(compare func(comparison) error) (err error) {
	r := nfsRig{mount: "/run/bench-mount", local: "/run/bench-local"}
	if err := r.prepare(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, syscall.Unmount(r.mount, 0)) }()
	for _, strategy := range []frwr.Strategy{frwr.Auto, frwr.Windows} {
		if err := r.compareSmallReads(compare, strategy); err != nil {
			return err
		}
	}
	if err := compareReadAhead(compare); err != nil {
		return err
	}
	nfsURL := "nfs://" + guestHost + "/"
	const bytes, files = nfsFileSize / 1e6, nfsTreeFiles
	for _, c := range []comparison{
		{name: "nfscp, read", unit: "MB/s", ours: r.rate(bytes, programs.nfscp, "-q", nfsURL+"file", os.DevNull), peers: []peer{
			{"dd iflag=direct", r.rate(bytes, "dd", "if="+r.mount+"/file", "of="+os.DevNull, "iflag=direct", "bs=1M"), 1.3}}},
		{name: "nfscp, read to a file", unit: "MB/s", ours: r.rate(bytes, programs.nfscp, "-q", nfsURL+"file", r.local+"/copy"), peers: []peer{
			{"dd iflag=direct", r.rate(bytes, "dd", "if="+r.mount+"/file", "of="+r.local+"/copy", "iflag=direct", "bs=1M"), 1.3}}},
		{name: "nfscp, write", unit: "MB/s", ours: r.rate(bytes, programs.nfscp, "-q", r.local+"/file", nfsURL+"copy"), peers: []peer{
			{"dd oflag=direct", r.rate(bytes, "dd", "if="+r.local+"/file", "of="+r.mount+"/copy", "oflag=direct", "bs=1M"), 1.3}}},
		{name: "nfscp, read 4 KiB files", unit: "1/s", ours: r.rate(files, programs.nfscp, "-qr", nfsURL+"tree", r.local+"/copy"), peers: []peer{
			{"cp -r", r.rate(files, "cp", "-r", r.mount+"/tree", r.local+"/copy"), 0}}},
		{name: "nfscp, write 4 KiB files", unit: "1/s", ours: r.rate(files, programs.nfscp, "-qr", r.local+"/tree", nfsURL+"copy"), peers: []peer{
			{"cp -r", r.rate(files, "cp", "-r", r.local+"/tree", r.mount+"/copy"), 0}}},
	} {
		c.rate, c.operations = true, 1
		if err := compare(c); err != nil {
			return err
		}
	}
	return nil
}

func (r *nfsRig) prepare() error {
	err := errors.Join(os.Mkdir(r.mount, 0o755), os.Mkdir(r.local, 0o755))
	data := make([]byte, nfsFileSize)
	for _, dir := range []string{r.local, guest.Export} {
		err = errors.Join(err, os.WriteFile(dir+"/file", data, 0o644), os.Mkdir(dir+"/tree", 0o755))
		for i := range nfsTreeFiles {
			err = errors.Join(err, os.WriteFile(fmt.Sprint(dir, "/tree/", i), data[:nfsSmallRead], 0o644))
		}
	}
	return errors.Join(err, os.WriteFile(guest.Export+"/f", data[:nfsSmallRead], 0o644), r.remount())
}

// remount empties the kernel client's caches, and ends its delegations.
func (r *nfsRig) remount() error {
	_ = syscall.Unmount(r.mount, 0) // the first time it is not mounted
	return syscall.Mount(guestHost+":/", r.mount, "nfs4", 0, "vers=4.1,proto=rdma,port=20049,addr="+guestHost+",clientaddr="+guestHost)
}

// rate times a command that does so much work, and removes its copy.
func (r *nfsRig) rate(work float64, program string, args ...string) measurement {
	return func() (float64, error) {
		counting.begin()
		start := time.Now()
		err := guest.Tool(context.Background(), program, args...)
		rate := work / time.Since(start).Seconds()
		counting.end(work)
		return rate, errors.Join(err, r.remount(), os.RemoveAll(r.local+"/copy"), os.RemoveAll(guest.Export+"/copy"))
	}
}

func (r *nfsRig) compareSmallReads(compare func(comparison) error, strategy frwr.Strategy) error {
	client, err := nfs4.Dial(context.Background(), guestHost, &nfs4.Config{RDMA: rpcrdma.ClientConfig{Strategy: strategy}})
	if err != nil {
		return err
	}
	defer client.Close()
	ours, err := client.FS(context.Background()).OpenFile("file", os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer ours.Close()
	theirs, err := os.OpenFile(filepath.Join(r.mount, "file"), os.O_RDONLY|syscall.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer theirs.Close()
	arena := frwr.NewArena()
	defer arena.Close()
	buffer := arena.Alloc(nfsSmallRead)
	timeReads := func(readAt func([]byte, int64) (int, error)) measurement {
		return func() (float64, error) {
			times := make([]float64, 1000)
			for i := range times {
				start := time.Now()
				if _, err := readAt(buffer, int64(i)*nfsSmallRead); err != nil {
					return 0, err
				}
				times[i] = time.Since(start).Seconds() * 1e6
			}
			return median(times), nil
		}
	}
	c := comparison{name: "4 KiB read", unit: "µs", operations: 1000, ours: timeReads(ours.ReadAt), peers: []peer{{"kernel, O_DIRECT", timeReads(theirs.ReadAt), 1.5}}}
	keys := "register"
	if strategy != frwr.Auto { // only the default settings have a goal
		c.name, c.peers[0].goal, keys = c.name+", "+strategy.String(), 0, "window"
	}
	// It reads the file f with no session and no open file, which is the least that nfsd allows.
	c.peers = append(c.peers, peer{"C client, " + keys, baselineOf("p50_us", nfsd, fmt.Sprintf("read 1000 %d %s spin", nfsSmallRead, keys)), 0})
	return compare(c)
}
