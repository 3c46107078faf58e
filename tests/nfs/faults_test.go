//go:build linux

package nfs

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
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
		must.OK(s, os.Chown(dir+"/old", rdmatest.Nobody, rdmatest.Nobody))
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
	must.OK(s, p.Process.Signal(syscall.SIGSTOP))
	if !underWay(dir) {
		s.Fatal("the copy ended too soon")
	}
	return func() { must.OK(s, p.Process.Signal(syscall.SIGCONT)) }
}

func TestFullDisk(t *testing.T) {
	s := newSite(t)
	s.mountMemory(s.data, "12m")
	defer s.withOldFiles(8 * mib)()
	s.nfscp(s.url+"new", "old").start().fails("old: no space left on device")

	resize := func(size string) { must.OK(t, unix.Mount("", s.server.Dir, "", unix.MS_REMOUNT, "size="+size)) }
	resize("12m")
	defer resize("75%")
	s.nfscp("new", s.url+"old").start().fails(s.url + "old: no space left on the server's disk")
}

func TestDeniedAndMissing(t *testing.T) {
	s := newSite(t)
	defer s.withOldFiles(oldSize)()
	s.nfscp(s.url+"none", "old").start().fails(s.url + "none: no such file or directory")
	s.nfscp("none", s.url+"old").start().fails("none: no such file or directory")
	must.OK(t, errors.Join(os.Chmod(s.export, 0o755), os.Chmod(s.export+"/new", 0o600)))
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
		must.OK(t, exec.Command("exportfs", "-i", "-o", "rw,no_root_squash,no_subtree_check,fsid=0,"+security, "*:"+s.server.Dir).Run())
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
		must.OK(t, p.Process.Signal(os.Interrupt))
		thaw()
		p.fails("nfscp: interrupted")
	}
}

// The server keeps the session, and the client comes back on a new connection.
func TestDroppedConnection(t *testing.T) {
	s := newSite(t)
	device := stage.SpareDevice(t)
	s.use(device)
	drop := func() { must.OK(t, errors.Join(stage.Delete(device), stage.Add(device))) }

	upload, pieces := s.nfscp("-", s.url+"file"), 0
	input := must.Value(upload.StdinPipe())
	upload.start()
	eachPiece(newSize, func(piece []byte) {
		if pieces++; pieces == 12 {
			drop()
		}
		if _, err := input.Write(piece); err != nil {
			upload.succeeds()
		}
	})
	must.OK(t, input.Close())
	upload.succeeds()

	download := s.nfscp(s.url+"file", "-")
	output := must.Value(download.StdoutPipe())
	download.start()
	s.wantStream(output, newSize, drop)
	download.succeeds()
}

// Both copies meet the same restart, since its grace period is long.
func TestServerRestart(t *testing.T) {
	s := newSite(t)
	s.withOldFiles(newSize)
	upload := s.nfscp("new", s.url+"old").start()
	thawUpload := s.freezeMidway(upload, s.export)
	download := s.nfscp(s.url+"new", "old").start()
	thawDownload := s.freezeMidway(download, s.data)

	s.server.Stop(t)
	thawUpload()
	thawDownload()
	s.server.Start(t)

	upload.succeeds()
	download.succeeds()
	s.wantFile(s.export+"/old", newSize)
	s.wantFile(s.data+"/old", newSize)
	s.wantNames(s.export, "new", "old")
}

// A write that fails, for any client, makes nfsd change its verifier.
func TestAStreamSurvivesRestartsAndANeighboursFullDisk(t *testing.T) {
	const size = 512 * mib
	s := newSite(t)
	full := s.export + "/full"
	must.OK(t, os.Mkdir(full, 0))
	s.mountMemory(full, "64k")
	s.makeFile(full+"/filler", 64<<10)
	s.exportAlso(full, "fsid=7")

	upload, pieces := s.nfscp("-", s.url+"file"), 0
	input := must.Value(upload.StdinPipe())
	upload.start()
	eachPiece(size, func(piece []byte) {
		if _, err := input.Write(piece); err != nil {
			upload.succeeds()
		}
		switch pieces++; {
		case pieces == 5 || pieces == 300:
			s.server.Stop(t)
			if pieces == 5 {
				// The export is in memory and loses nothing, so do to it what a crash would.
				// So early, nothing has been committed.
				must.OK(t, os.Truncate(must.Value(filepath.Glob(s.export + "/.verbena-*"))[0], 0))
			}
			s.server.Start(t)
			s.server.EndGrace(t)
		case pieces%64 == 40:
			s.nfscp("--tcp", "/nfscp", s.url+"full/file").start().fails("no space left")
		}
	})
	must.OK(t, input.Close())
	upload.succeeds()
	s.wantFile(s.export+"/file", size)
	s.wantNames(s.export, "file", "full")
	if t.Logf("at most %d MiB", upload.peakMemory()/mib); upload.peakMemory() >= 128*mib {
		t.Error("that is too much memory")
	}
}

// The server has no account for this user, so it goes by the groups in the call.
func TestGroupsThatAreLeftOutAreNamed(t *testing.T) {
	s := newSite(t)
	member := &syscall.Credential{Uid: user, Gid: ownGroup}
	for group := range uint32(40) {
		member.Groups = append(member.Groups, 5001+group)
	}
	read := func(group int) *process {
		s.makeFile(s.export+"/file", oldSize)
		must.OK(t, errors.Join(os.Chown(s.export+"/file", 0, group), os.Chmod(s.export+"/file", 0o640)))
		p := s.nfscp(s.url+"file", "-")
		p.SysProcAttr.Credential = member
		return p.start()
	}
	read(5003).succeeds()
	read(5038).fails("only 16 of your groups, and 24 were left out")
}

func TestAReferralIsOneEntryOfATree(t *testing.T) {
	s := newSite(t)
	must.OK(t, os.MkdirAll(s.export+"/tree/away", 0o755))
	s.mountMemory(s.export+"/tree/away", "64k")
	s.exportAlso(s.export+"/tree/away", "fsid=8,refer=/elsewhere@192.0.2.1")
	s.makeFile(s.export+"/tree/file", oldSize)
	s.nfscp("-r", s.url+"tree", ".").start().fails("tree/away: is a referral to another server")
	s.wantFile(s.data+"/tree/file", oldSize)
}

func TestASourceThatChangesLeavesTheOldFile(t *testing.T) {
	s := newSite(t)
	defer s.withOldFiles(newSize / 4)()
	for source, args := range map[string][]string{s.data: {"new", s.url + "old"}, s.export: {s.url + "new", "old"}} {
		file, ended := must.Value(os.OpenFile(source+"/new", os.O_WRONLY, 0)), make(chan struct{})
		var writer sync.WaitGroup
		writer.Go(func() {
			for {
				select {
				case <-ended:
					return
				case <-time.After(2 * time.Millisecond):
					must.Value(file.WriteAt([]byte("NEW!"), 0))
				}
			}
		})
		s.nfscp(args...).start().fails("new: the file changed while it was read")
		close(ended)
		writer.Wait()
		must.OK(t, file.Close())
	}
}
