//go:build linux

package nfs

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// copies runs nfscp, and checks its peak memory.
func (s *site) copies(args ...string) {
	s.Helper()
	start, p := time.Now(), s.nfscp(args...).start()
	p.succeeds()
	peak := p.peakMemory()
	if s.Logf("%q: %v, at most %d MiB", args, time.Since(start).Round(time.Millisecond), peak/mib); peak >= 64*mib {
		s.Error("that is too much memory")
	}
}

func TestLargeFile(t *testing.T) {
	for name, test := range map[string]struct {
		size int
		flag string
	}{
		"default": {256 * mib, "--quiet"}, "windows": {24*mib + 1, "--register=windows"}, "deep": {24*mib + 2, "--depth=32"},
		"odd block": {mib + 3, "--block=3001"}, "tcp": {24*mib + 3, "--tcp"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.makeFile(s.data+"/file", test.size)
			s.copies(test.flag, "file", s.url)
			s.wantFile(s.export+"/file", test.size)
			if owner := must.Value(os.Stat(s.export + "/file")).Sys().(*syscall.Stat_t); owner.Uid != rdmatest.Nobody || owner.Gid != rdmatest.Nobody {
				t.Errorf("the file belongs to %d:%d", owner.Uid, owner.Gid)
			}
			must.OK(t, os.Remove(s.data+"/file"))
			s.copies(test.flag, s.url+"file", "back")
			s.wantFile(s.data+"/back", test.size)
			s.wantNames(s.export, "file")
			s.wantNames(s.data, "back")
		})
	}
}

// makeTree makes 1,000 files in 20 directories, and returns their contents by path.
func (s *site) makeTree(root string) map[string][]byte {
	sizes := []int{0, 1, 3, 511, 3777, 4095, 4097, 9001, 0, 17}
	names := []string{"plain", "with  spaces ", "naïve café", "文件", "-dash", "100%", "new\nline"}
	tree := map[string][]byte{}
	for i := range 1000 {
		path, size := fmt.Sprintf("%s %d/größe %d/%s%d", names[i%5], i%5, i%3, names[i%len(names)], i), sizes[i%len(sizes)]
		if i%50 == 0 {
			size = []int{65535, 65536, 65537, mib - 1000}[i/50%4]
		}
		tree[path] = noise[i:][:size]
		must.OK(s, os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o755))
		must.OK(s, os.WriteFile(filepath.Join(root, path), tree[path], 0o644))
	}
	return tree
}

func (s *site) wantTree(root string, want map[string][]byte) {
	s.Helper()
	found := 0
	must.OK(s, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			found++
			if content, ok := want[must.Value(filepath.Rel(root, path))]; !ok || !bytes.Equal(must.Value(os.ReadFile(path)), content) {
				s.Errorf("%q differs, or should not be there", path)
			}
		}
		return err
	}))
	if found != len(want) {
		s.Errorf("%s has %d files, want %d", root, found, len(want))
	}
}

func TestTree(t *testing.T) {
	s := newSite(t)
	tree := s.makeTree(s.data + "/tree")
	s.copies("-r", "tree", s.url)
	s.wantTree(s.export+"/tree", tree)
	s.copies("-r", s.url+"tree", "back")
	s.wantTree(s.data+"/back", tree)
}

// Many large files at once compete for buffers and for locked memory.
func TestTreeOfLargeFiles(t *testing.T) {
	s := newSite(t)
	const files, size = 20, 2*mib + 1
	must.OK(t, os.Mkdir(s.data+"/tree", 0o755))
	for i := range files {
		s.makeFile(fmt.Sprint(s.data, "/tree/", i), size)
	}
	s.copies("--register=windows", "-r", "tree", s.url)
	s.copies("-r", s.url+"tree", "back")
	for i := range files {
		s.wantFile(fmt.Sprint(s.data, "/back/", i), size)
	}
}

func TestAWriteOnlyDestination(t *testing.T) {
	s := newSite(t)
	for _, dir := range []string{s.data, s.export} {
		s.makeFile(dir+"/note", oldSize)
		must.OK(t, errors.Join(os.Mkdir(dir+"/inbox", 0), os.Chmod(dir+"/inbox", 0o733)))
	}
	s.copies("note", s.url+"inbox/")
	s.copies(s.url+"note", "inbox/")
	for _, dir := range []string{s.data, s.export} {
		s.wantNames(dir+"/inbox", "note")
		s.wantFile(dir+"/inbox/note", oldSize)
	}
}

func TestDeepTreesWithFewDescriptors(t *testing.T) {
	s, tree := newSite(t), map[string][]byte{}
	for i := range 9 {
		dir := fmt.Sprint(i, strings.Repeat("/d", 200))
		tree[dir+"/file"] = noise[:i]
		must.OK(t, errors.Join(os.MkdirAll(s.data+"/tree/"+dir, 0o755), os.WriteFile(s.data+"/tree/"+dir+"/file", noise[:i], 0o644)))
	}
	for _, args := range [][]string{{"tree", s.url}, {s.url + "tree", "back"}, {"tree", "twin"}} {
		p := s.nfscp(append(args, "-r")...).start()
		must.OK(t, unix.Prlimit(p.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1024, Max: 1024}, nil))
		p.succeeds()
	}
	for _, root := range []string{s.export + "/tree", s.data + "/back", s.data + "/twin"} {
		s.wantTree(root, tree)
	}
}

func TestAReadOnlyFileIsReplacedOnlyByForce(t *testing.T) {
	s := newSite(t)
	s.withOldFiles(2 * oldSize)
	for dir, args := range map[string][]string{s.export: {"new", s.url + "old"}, s.data: {s.url + "new", "old"}} {
		must.OK(t, os.Chmod(dir+"/old", 0o440))
		s.nfscp(args...).start().fails("old: is read-only")
		s.wantFile(dir+"/old", oldSize)
		s.copies(append(args, "-f")...)
		if s.wantFile(dir+"/old", 2*oldSize); must.Value(os.Stat(dir+"/old")).Mode() != 0o440 {
			t.Error("the mode has changed")
		}
	}
}
