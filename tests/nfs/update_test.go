//go:build linux

package nfs

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

func describe(t *testing.T, dir string) string {
	find := exec.Command("sh", "-c", `find . -printf '%p %y %m %U:%G %T@ %l\n' | sort`)
	find.Dir = dir
	return string(must.Value(find.Output()))
}

func (s *site) prints(want string, args ...string) {
	s.Helper()
	p := s.nfscp(args...)
	p.SysProcAttr.Credential = asRoot
	if got, err := p.Output(); err != nil || string(got) != want {
		s.Errorf("%q printed %q and %q, want %q: %v", args, got, &p.stderr, want, err)
	}
}

func TestArchiveKeepsATreeAndItsHoles(t *testing.T) {
	s := newSite(t)
	tree := s.data + "/tree"
	must.OK(t, errors.Join(os.MkdirAll(tree+"/closed/empty", 0o755), os.Symlink("nowhere", tree+"/link"), os.Lchown(tree+"/link", user, ownGroup)))
	s.makeFile(tree+"/closed/large", 3*mib)
	s.makeFile(tree+"/tool", 100)
	holes := map[string][]int64{"start": {0}, "end": {16*mib - 4096}, "between": {4096, 2 * mib, 2*mib + 8192}, "none": nil}
	for name, pages := range holes {
		file := must.Value(os.Create(tree + "/" + name))
		for _, offset := range pages {
			must.Value(file.WriteAt(noise[:4096], offset))
		}
		must.OK(t, errors.Join(file.Truncate(16*mib), file.Close()))
	}
	must.OK(t, errors.Join(os.Chown(tree+"/tool", colleague, teamGroup), unix.Chmod(tree+"/tool", 0o6750), unix.Chmod(tree+"/closed", 0o2510)))

	s.prints("", "-a", "--connections=4", "tree", s.url)
	s.prints("", "-a", s.url+"tree", "back")
	for _, copied := range []string{s.export + "/tree", s.data + "/back"} {
		if want, got := describe(t, tree), describe(t, copied); got != want {
			t.Errorf("%s is\n%s\nand should be\n%s", copied, got, want)
		}
		must.OK(t, exec.Command("diff", "-r", "--no-dereference", tree, copied).Run())
		for name := range holes {
			blocks := func(dir string) int64 { return must.Value(os.Stat(dir + "/" + name)).Sys().(*syscall.Stat_t).Blocks }
			if blocks(copied) > blocks(tree) {
				t.Errorf("%s/%s has %d blocks, and its source %d", copied, name, blocks(copied), blocks(tree))
			}
		}
	}

	s.makeFile(tree+"/closed/large", 10)
	s.prints(s.url+"tree/closed/large\n", "-auv", "tree", s.url)
	s.prints("back/closed/large\n", "-auv", s.url+"tree/.", "back")
	if want, got := describe(t, tree), describe(t, s.data+"/back"); got != want {
		t.Errorf("after the update it is\n%s\nand should be\n%s", got, want)
	}
}

func TestAHugeHoleIsNotRead(t *testing.T) {
	s := newSite(t)
	const size = 1 << 42
	file := must.Value(os.Create(s.data + "/disk"))
	must.Value(file.WriteAt([]byte("middle"), size/2))
	must.OK(t, errors.Join(file.Truncate(size), file.Close()))
	s.nfscp("disk", s.url).start().succeeds()
	copied, got := must.Value(os.Open(s.export+"/disk")), make([]byte, 6)
	defer copied.Close()
	if must.Value(copied.ReadAt(got, size/2)); string(got) != "middle" || must.Value(copied.Stat()).Size() != size {
		t.Errorf("the copy has %q", got)
	}
}

func TestALaterRunRemovesWhatAKilledOneLeft(t *testing.T) {
	s := newSite(t)
	must.OK(t, errors.Join(os.Mkdir(s.jail+"/proc", 0), unix.Mount("proc", s.jail+"/proc", "proc", 0, ""), os.WriteFile(s.jail+"/small", nil, 0o644)))
	for dest, dir := range map[string]string{s.url: s.export, "./": s.data} {
		var copies []*process
		var inputs []io.WriteCloser
		for i := range 2 {
			p := s.nfscp("-", fmt.Sprint(dest, i))
			inputs = append(inputs, must.Value(p.StdinPipe()))
			copies = append(copies, p.start())
			must.Value(inputs[i].Write(noise))
			s.eventually("it has a file", func() bool { return len(must.Value(os.ReadDir(dir))) == i+1 })
		}
		must.OK(t, errors.Join(copies[0].Process.Kill(), copies[1].Process.Signal(syscall.SIGSTOP)))
		_ = copies[0].Wait()
		if printed := string(must.Value(s.nfscp("-v", "/small", dest).Output())); strings.Count(printed, "removed ") != 1 {
			t.Errorf("it printed %q", printed)
		}
		must.OK(t, errors.Join(copies[1].Process.Signal(syscall.SIGCONT), inputs[1].Close()))
		copies[1].succeeds()
		s.wantNames(dir, "1", "small")
	}
}
