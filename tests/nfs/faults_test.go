//go:build linux

package nfs

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
)

const (
	oldSize = 1000
	newSize = 48*mib + 5
)

// withOldFiles puts "old" and "new" on both sides. The result checks that they are
// as they were, and alone.
func (s *site) withOldFiles(size int) (unchanged func()) {
	for _, dir := range []string{s.data, s.export} {
		s.makeFile(dir+"/old", oldSize)
		s.makeFile(dir+"/new", size)
	}
	return func() {
		s.Helper()
		for _, dir := range []string{s.data, s.export} {
			s.wantNames(dir, "new", "old")
			s.wantFile(dir+"/old", oldSize)
		}
	}
}

// freezeMidway stops a copy while it is writing into dir, so that no fault can come
// too late.
func (s *site) freezeMidway(p *process, dir string) (thaw func()) {
	s.Helper()
	s.eventually("the copy got under way", func() bool { return underWay(dir) })
	check(s, p.Process.Signal(syscall.SIGSTOP))
	if !underWay(dir) {
		s.Fatal("the copy ended too soon")
	}
	return func() { check(s, p.Process.Signal(syscall.SIGCONT)) }
}

func TestFullDisk(t *testing.T) {
	s := newSite(t)
	s.mountMemory(s.data, "12m")
	defer s.withOldFiles(8 * mib)()
	s.nfscp(s.url+"new", "old").start().fails("old: no space left on device")

	resize := func(size string) { check(t, unix.Mount("", s.server.Dir, "", unix.MS_REMOUNT, "size="+size)) }
	resize("12m")
	defer resize("75%")
	s.nfscp("new", s.url+"old").start().fails(s.url + "old: no space left on the server's disk")
}

func TestDeniedAndMissing(t *testing.T) {
	s := newSite(t)
	defer s.withOldFiles(oldSize)()
	s.nfscp(s.url+"none", "old").start().fails(s.url + "none: no such file or directory")
	s.nfscp("none", s.url+"old").start().fails("none: no such file or directory")
	check(t, errors.Join(os.Chmod(s.export, 0o755), os.Chmod(s.export+"/new", 0o600)))
	s.nfscp("new", s.url+"old").start().fails(s.url + "old: permission denied by the server")
	s.nfscp(s.url+"new", "old").start().fails(s.url + "new: permission denied by the server")
}

// nfsd may look a user's groups up by itself, so a scripted server is the witness.
func TestTheUsersGroupsAreSent(t *testing.T) {
	s, server := newSite(t), nfstest.New()
	p := s.nfscp("--tcp", "-", "nfs://"+server.Listen(t)+"/file")
	user := p.SysProcAttr.Credential
	for group := range uint32(20) {
		user.Groups = append(user.Groups, 100+group)
	}
	p.start().succeeds()
	if got := server.Caller(); got.UID != user.Uid || got.GID != user.Gid || !slices.Equal(got.Groups, user.Groups[:16]) {
		t.Errorf("the server saw %+v", got)
	}
}

func TestAnExportThatWantsAReservedPort(t *testing.T) {
	s := newSite(t)
	export := func(security string) {
		check(t, exec.Command("exportfs", "-i", "-o", "rw,no_root_squash,no_subtree_check,fsid=0,"+security, "*:"+s.server.Dir).Run())
	}
	export("secure")
	defer export("insecure")
	s.makeFile(s.export+"/file", oldSize)
	s.nfscp("--tcp", s.url+"file", "user").start().fails("needs a reserved source port")
	s.nfscp("--tcp", "--reserved-port", s.url+"file", "user").start().fails("takes root or CAP_NET_BIND_SERVICE")
	s.nfscp(s.url+"file", "rdma").start().succeeds()
	root := s.nfscp("--tcp", s.url+"file", "root")
	root.SysProcAttr.Credential = nil
	root.start().succeeds()
	s.wantNames(s.data, "rdma", "root")
}

func TestCtrlC(t *testing.T) {
	s := newSite(t)
	defer s.withOldFiles(newSize)()
	for dir, args := range map[string][]string{s.export: {"new", s.url + "old"}, s.data: {s.url + "new", "old"}} {
		p := s.nfscp(args...).start()
		thaw := s.freezeMidway(p, dir)
		check(t, p.Process.Signal(os.Interrupt))
		thaw()
		p.fails("nfscp: interrupted")
	}
}

// The server keeps the session, and the client comes back on a new connection.
func TestDroppedConnection(t *testing.T) {
	s := newSite(t)
	device := stage.SpareDevice(t)
	s.use(device)
	drop := func() { check(t, errors.Join(stage.Delete(device), stage.Add(device))) }

	upload, pieces := s.nfscp("-", s.url+"file"), 0
	input := must(upload.StdinPipe())
	upload.start()
	eachPiece(newSize, func(piece []byte) {
		if pieces++; pieces == 12 {
			drop()
		}
		if _, err := input.Write(piece); err != nil {
			upload.succeeds()
		}
	})
	check(t, input.Close())
	upload.succeeds()

	download := s.nfscp(s.url+"file", "-")
	output := must(download.StdoutPipe())
	download.start()
	s.wantStream(output, newSize, drop)
	download.succeeds()
}

// All three copies meet the same restart, since its grace period is long.
func TestServerRestart(t *testing.T) {
	s := newSite(t)
	s.withOldFiles(newSize)
	check(t, errors.Join(os.Mkdir(s.export+"/piped", 0), os.Chmod(s.export+"/piped", 0o777)))
	s.makeFile(s.export+"/piped/old", oldSize)

	piped := s.nfscp("-", s.url+"piped/old")
	input := must(piped.StdinPipe())
	piped.start()
	eachPiece(16*mib, func(piece []byte) { must(input.Write(piece)) })
	upload := s.nfscp("new", s.url+"old").start()
	thawUpload := s.freezeMidway(upload, s.export)
	download := s.nfscp(s.url+"new", "old").start()
	thawDownload := s.freezeMidway(download, s.data)

	s.server.Stop(t)
	// The export is in memory and loses nothing, so do to it what a crash would.
	for _, path := range append(must(filepath.Glob(s.export+"/.verbena-*")), must(filepath.Glob(s.export+"/piped/.verbena-*"))...) {
		check(t, os.Truncate(path, 0))
	}
	thawUpload()
	thawDownload()
	check(t, input.Close())
	s.server.Start(t)

	upload.succeeds()
	download.succeeds()
	piped.fails("piped/old: the server restarted")
	s.wantFile(s.export+"/old", newSize)
	s.wantFile(s.data+"/old", newSize)
	s.wantFile(s.export+"/piped/old", oldSize)
	s.wantNames(s.export, "new", "old", "piped")
	s.wantNames(s.export+"/piped", "old")
}
