package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

var updateFiles = flag.Int("files", 20_000, "the `number` of files in the tree of the suite nfs-update")

func init() {
	register(suite{
		name: "nfs-update",
		about: "nfscp -au against rsync -a over the kernel's mount, both over RDMA, on a tree in which nothing has changed.\n" +
			"Half of its files are in one directory, and the others in directories of 100. The mount's caches begin empty.",
		rounds: 3,
		guest:  guest.RXE,
		run:    runUpdates,
	})
}

func runUpdates(compare func(comparison) error) (err error) {
	r := nfsRig{mount: "/run/bench-mount", local: "/run/bench-local"}
	if err := errors.Join(os.Mkdir(r.mount, 0o755), os.Mkdir(r.local, 0o755), syscall.Mount("none", r.local, "tmpfs", 0, "nr_inodes=0"), r.remount()); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, syscall.Unmount(r.mount, 0)) }()
	if err := makeTree(r.local + "/tree"); err != nil {
		return err
	}
	url, peak := "nfs://"+guestHost+"/", 0.0
	run := func(program string, args ...string) measurement {
		return func() (float64, error) {
			cmd, start := exec.Command(program, args...), time.Now()
			printed, err := cmd.CombinedOutput()
			if err != nil || len(printed) > 0 {
				return 0, fmt.Errorf("%v: %v: %.500s", cmd, err, printed)
			}
			if program == programs.nfscp {
				peak = max(peak, float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024)
			}
			return float64(*updateFiles) / 1e3 / time.Since(start).Seconds(), r.remount()
		}
	}
	if _, err := run(programs.nfscp, "-a", r.local+"/tree", url)(); err != nil {
		return err
	}
	// Each prints what it copies, so silence shows that the trees are the same.
	return compareAll(compare,
		comparison{name: "to the server", unit: "k/s", rate: true, operations: float64(*updateFiles), ours: run(programs.nfscp, "-auv", r.local+"/tree", url), peers: []peer{
			{"rsync -a", run("rsync", "-ai", r.local+"/tree", r.mount), 3}}},
		comparison{name: "from the server", unit: "k/s", rate: true, operations: float64(*updateFiles), ours: run(programs.nfscp, "-auv", url+"tree", r.local), peers: []peer{
			{"rsync -a", run("rsync", "-ai", r.mount+"/tree", r.local), 3}}},
		comparison{name: "memory, copy or update", unit: "MiB", ours: func() (float64, error) { return peak, nil }, peers: limit(128)})
}

func makeTree(root string) (err error) {
	const perDirectory = 100
	for i := 0; i < *updateFiles && err == nil; i++ {
		dir := fmt.Sprint(root, "/", min(i, *updateFiles/2)/perDirectory)
		if i%perDirectory == 0 {
			err = os.MkdirAll(dir, 0o755)
		}
		err = cmp.Or(err, os.WriteFile(fmt.Sprintf("%s/file-%07d.txt", dir, i), nil, 0o644))
	}
	return err
}
