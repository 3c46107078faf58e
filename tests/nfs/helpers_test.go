//go:build linux

// Package nfs tests nfscp and nfs4 against the kernel's NFS server, in the guest.
package nfs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
)

const (
	mib          = 1 << 20
	lockedMemory = 8 * mib
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithNFS()) }

// site is the server, and a jail that holds nfscp, the device nodes and /data.
type site struct {
	testing.TB
	server     *rdmatest.NFSServer
	jail, data string
	export     string // a new directory on the server
	url        string // of export
}

func newSite(t testing.TB) *site {
	t.Helper()
	s := &site{TB: t, server: rdmatest.NFS(t), jail: t.TempDir()}
	s.mountMemory(s.jail, "75%")
	s.data, s.export = filepath.Join(s.jail, "data"), must.Value(os.MkdirTemp(s.server.Dir, "test"))
	t.Cleanup(func() { must.OK(t, os.RemoveAll(s.export)) })
	must.OK(t, errors.Join(os.Mkdir(s.data, 0), os.Chmod(s.data, 0o777), os.Chmod(s.export, 0o777), os.MkdirAll(s.jail+"/dev/infiniband", 0o755),
		os.WriteFile(s.jail+"/nfscp", must.Value(os.ReadFile(rdmatest.Build(t, "github.com/verbena-rdma/verbena/cmd/nfscp"))), 0o755)))
	s.use(s.server.Device)
	return s
}

// use reaches the server through a device.
func (s *site) use(device *rdmatest.Device) {
	s.url = "nfs://" + device.Addr.String() + "/" + filepath.Base(s.export) + "/"
	for _, node := range must.Value(filepath.Glob("/dev/infiniband/*")) {
		var info unix.Stat_t
		must.OK(s, unix.Stat(node, &info))
		if err := unix.Mknod(s.jail+node, unix.S_IFCHR, int(info.Rdev)); !errors.Is(err, fs.ErrExist) {
			must.OK(s, errors.Join(err, os.Chmod(s.jail+node, 0o666)))
		}
	}
}

func (s *site) mountMemory(dir, size string) {
	must.OK(s, unix.Mount("none", dir, "tmpfs", 0, "size="+size))
	s.Cleanup(func() { must.OK(s, unix.Unmount(dir, unix.MNT_DETACH)) })
}

// exportAlso exports a mount point below the site's directory.
func (s *site) exportAlso(dir, options string) {
	must.OK(s, exec.Command("exportfs", "-i", "-o", "rw,insecure,no_subtree_check,"+options, "*:"+dir).Run())
	s.Cleanup(func() { must.OK(s, exec.Command("exportfs", "-u", "*:"+dir).Run()) })
}

// process is nfscp in the jail, as a user who is not root.
type process struct {
	*exec.Cmd
	t      testing.TB
	stderr strings.Builder
}

func (s *site) nfscp(args ...string) *process {
	p := &process{Cmd: rdmatest.Command(s.TB, lockedMemory, "/nfscp", args...), t: s.TB}
	p.SysProcAttr.Chroot, p.Dir, p.Stderr, p.Env = s.jail, "/data", &p.stderr, []string{}
	return p
}

func (p *process) start() *process {
	p.t.Helper()
	must.OK(p.t, p.Start())
	return p
}

func (p *process) succeeds() {
	p.t.Helper()
	if err := p.Wait(); err != nil {
		p.t.Fatalf("%q: %v: %s", p.Args, err, &p.stderr)
	}
}

// peakMemory is an upper bound, since the kernel's figure starts from that of this process.
func (p *process) peakMemory() int64 { return p.ProcessState.SysUsage().(*syscall.Rusage).Maxrss << 10 }

func (p *process) fails(want string) {
	p.t.Helper()
	_ = p.Wait() // the status is checked next
	if lines := p.stderr.String(); p.ProcessState.ExitCode() != 1 || !strings.Contains(lines, want) || strings.Contains(lines, "may be left") {
		p.t.Errorf("%q: %v with %q, want a failure with %q", p.Args, p.ProcessState, lines, want)
	}
}

var noise = func() []byte {
	data := make([]byte, mib)
	must.Value(rand.NewChaCha8([32]byte{}).Read(data))
	return data
}()

// eachPiece yields size bytes in which no two pages are the same. It is quick in
// an emulated machine, and keeps this process small.
func eachPiece(size int, yield func([]byte)) {
	piece := bytes.Clone(noise)
	for offset := 0; offset < size; offset += mib {
		for page := 0; page < mib; page += 4096 {
			binary.BigEndian.PutUint64(piece[page:], uint64(offset+page))
		}
		yield(piece[:min(mib, size-offset)])
	}
}

func (s *site) makeFile(path string, size int) {
	file := must.Value(os.Create(path))
	eachPiece(size, func(piece []byte) { must.Value(file.Write(piece)) })
	must.OK(s, file.Close())
}

func (s *site) wantFile(path string, size int) {
	s.Helper()
	file := must.Value(os.Open(path))
	defer file.Close()
	s.wantStream(file, size, func() {})
}

// wantStream reads what makeFile writes, and calls midway a quarter of the way in.
func (s *site) wantStream(r io.Reader, size int, midway func()) {
	s.Helper()
	got, pieces := make([]byte, mib), 0
	eachPiece(size, func(want []byte) {
		if pieces++; pieces == size/mib/4 {
			midway()
		}
		if _, err := io.ReadFull(r, got[:len(want)]); err != nil || !bytes.Equal(got[:len(want)], want) {
			s.Fatalf("mebibyte %d differs: %v", pieces, err)
		}
	})
	if n, _ := r.Read(got); n > 0 {
		s.Fatal("there are too many bytes")
	}
}

// wantNames also shows that no temporary file is left.
func (s *site) wantNames(dir string, want ...string) {
	s.Helper()
	var got []string
	for _, entry := range must.Value(os.ReadDir(dir)) {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, want) {
		s.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

func (s *site) eventually(what string, holds func() bool) {
	s.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatal("it never happened that " + what)
		}
	}
}

// underWay tells whether dir holds a temporary file with data in it.
func underWay(dir string) bool {
	for _, path := range must.Value(filepath.Glob(dir + "/.verbena-*")) {
		if info, err := os.Stat(path); err == nil && info.Size() > mib {
			return true
		}
	}
	return false
}
