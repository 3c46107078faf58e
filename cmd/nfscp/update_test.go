package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/tempname"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
)

var longAgo = time.Date(2001, 2, 3, 4, 5, 6, 789, time.UTC)

// newArchive returns a server that lets files keep this process's owner and group.
func newArchive(entries ...nfstest.Entry) *nfstest.Server {
	server := nfstest.New(entries...)
	server.MayGiveTo = []string{strconv.Itoa(os.Geteuid()), strconv.Itoa(os.Getegid())}
	return server
}

func (s *stage) prints(want []string, args ...string) {
	s.Helper()
	got := strings.FieldsFunc(strings.ReplaceAll(s.succeeds(args...), s.url, "@"), func(r rune) bool { return r == '\n' })
	if slices.Sort(got); !slices.Equal(got, want) {
		s.Errorf("nfscp %q printed %q, want %q", args, got, want)
	}
}

func TestSeveralSources(t *testing.T) {
	s := newStage(t, nfstest.New(nfstest.File("far").Named("far")), files{"a": "1", "x/a": "2", "x/d/b": "3", "d/c": "4"})
	s.fails("several sources need", "a", "x/a", "@/missing")
	s.fails("one of several", "a", "-", "@/")
	s.fails("only one source", "a", "x/a", "-")
	status, _, stderr := s.run("--mkpath", "-r", "a", "gone", "x/a", "d", "x/d", "@/far", "@/p/q")
	if status != 1 || !strings.Contains(stderr, "gone: no such file") || !strings.Contains(stderr, "x/a: has the name of an earlier") || !strings.Contains(stderr, "2 of the sources") {
		t.Errorf("status %d: %s", status, stderr)
	}
	s.wantRemote(files{"far": "far", "p/": "", "p/q/": "", "p/q/a": "1", "p/q/far": "far", "p/q/d/": "", "p/q/d/b": "3", "p/q/d/c": "4"})
}

func TestMkpathAndDryRun(t *testing.T) {
	s := newStage(t, nfstest.New(), files{"tree/sub/a": "1", "b": "2"})
	s.fails("--mkpath", "b", "@/x/y")
	s.prints([]string{"@/x/y/tree/sub/a"}, "--dry-run", "--mkpath", "-a", "tree", "@/x/y/")
	s.prints([]string{"x/y"}, "--dry-run", "--mkpath", "b", "x/y")
	s.wantRemote(files{})
	s.succeeds("--mkpath", "b", "@/x/y")
	s.succeeds("--mkpath", "@/x/y", "new/dir/")
	s.prints([]string{"./b"}, "--dry-run", "@/x/y", "b")
	s.fails("is the source itself", "--dry-run", "b", "./b")
	s.wantRemote(files{"x/": "", "x/y": "2"})
	s.wantLocal(files{"tree/": "", "tree/sub/": "", "tree/sub/a": "1", "b": "2", "new/": "", "new/dir/": "", "new/dir/y": "2"})
}

func TestUpdateMovesOnlyWhatIsNewer(t *testing.T) {
	local := files{"tree/large": large}
	for i := range 30 {
		local[fmt.Sprint("tree/sub/", i)] = "old"
	}
	s := newStage(t, newArchive(), local)
	for path := range local {
		s.check(os.Chtimes(path, longAgo, longAgo))
	}
	s.check(os.Symlink("large", "tree/link"))
	s.succeeds("-a", "tree", "@/")
	s.succeeds("-a", "@/tree", "back")
	if info := must.Value(os.Stat("back/large")); !info.ModTime().Equal(longAgo) {
		t.Errorf("the time came back as %v", info.ModTime())
	}

	calls, changes := s.server.Calls(), s.server.Count(nfstest.SetAttr)
	s.prints(nil, "-auv", "tree", "@/")
	if calls = s.server.Calls() - calls; calls > 25 || s.server.Count(nfstest.SetAttr) != changes {
		t.Errorf("an update of nothing took %d calls, or changed something", calls)
	}
	s.check(os.WriteFile("tree/sub/7", []byte("new"), 0))
	s.check(os.WriteFile("back/sub/8", []byte("newer here"), 0))
	s.prints([]string{"@/tree/sub/7"}, "-au", "--dry-run", "tree", "@/")
	s.prints([]string{"@/tree/sub/7"}, "-auv", "tree", "@/")
	s.prints([]string{"back/sub/7"}, "-auv", "@/tree/.", "back")
	s.prints(nil, "-uv", "@/tree/sub/8", "back/sub/")

	// A file system with whole seconds has the copy all the same.
	s.server.Find("tree/large").Modified = longAgo.Truncate(time.Second)
	s.prints(nil, "-puv", "tree/large", "@/tree/")
	s.prints([]string{"@/tree/large"}, "-uv", "tree/large", "@/tree/")
}

func TestAFileThatCannotKeepItsOwnerIsNotSetuid(t *testing.T) {
	for _, server := range []*nfstest.Server{newArchive(), nfstest.New()} {
		s := newStage(t, server, files{"small": "1", "large": large})
		for _, name := range []string{"small", "large"} {
			s.check(os.Chmod(name, 0o751|os.ModeSetuid))
			s.succeeds("-p", name, "@/")
			if got, kept := server.Mode(name), server.MayGiveTo != nil; got&0o777 != 0o751 || (got&0o4000 != 0) != kept {
				t.Errorf("%s has mode %o, and its owner is kept: %v", name, got, kept)
			}
		}
		s.wantRemote(files{"small": "1", "large": large})
	}
}

func TestListing(t *testing.T) {
	odd, tool := nfstest.File("12345"), nfstest.File("")
	odd.Modified, odd.Owner, odd.Group, tool.Mode = longAgo, "ann@\x1b[2J", "100", 0o6745
	s := newStage(t, nfstest.New(nfstest.Dir(odd.Named("z\n\xff"), nfstest.Link("z").Named("l")).Named("dir"), tool.Named("a")), nil)
	lines := strings.Split(s.succeeds("--list", "-r", "@/"), "\n")
	if len(lines) != 5 || !strings.HasPrefix(lines[0], "-rwsr-Sr-x caller ") || !strings.HasSuffix(lines[2], " dir/l -> z") ||
		!strings.HasPrefix(lines[3], `-rw-r--r-- ann@\x1b[2J 100 `) || !strings.HasSuffix(lines[3], " 5 "+longAgo.Local().Format(time.DateTime)+` dir/z\n\xff`) {
		t.Errorf("the listing is %q", lines)
	}
	if got := s.succeeds("--list", "@/"); strings.Count(got, "\n") != 2 {
		t.Errorf("without -r it is %q", got)
	}
	var entry struct {
		Type, Mode, Owner string
		Size              int
		Modified          time.Time
		Exact             []byte `json:"path_base64"`
	}
	s.check(json.Unmarshal([]byte(strings.Split(s.succeeds("--list", "--json", "@/dir"), "\n")[1]), &entry))
	if entry.Type != "file" || entry.Mode != "0644" || entry.Owner != odd.Owner || entry.Size != 5 || !entry.Modified.Equal(longAgo) || string(entry.Exact) != "z\n\xff" {
		t.Errorf("the entry is %+v", entry)
	}
	s.fails("no such file", "--list", "@/gone")
	s.fails("not for --list", "--list", "-u", "@/")
}

func TestJSONOfACopy(t *testing.T) {
	s := newStage(t, nfstest.New(), files{"a\"": "123"})
	_, stdout, _ := s.run("--json", "gone", "a\"", "@/")
	var events []string
	for line := range strings.Lines(stdout) {
		var r struct {
			Event, Path         string
			Size, Copied, Bytes int
			OK                  bool
		}
		s.check(json.Unmarshal([]byte(line), &r))
		events = append(events, strings.ReplaceAll(fmt.Sprint(r), s.url, "@"))
	}
	if want := []string{"{error gone 0 0 0 false}", `{copied @/a" 3 0 0 false}`, "{error  0 0 0 false}", "{summary  0 1 3 false}"}; !slices.Equal(events, want) {
		t.Errorf("the events are %q", events)
	}
	s.fails("cannot both", "--json", "@/a", "-")
}

func TestOnlyTheTemporaryFilesOfDeadCopiesAreRemoved(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells which machine this is")
	}
	ended := exec.Command("true")
	must.OK(t, ended.Run())
	own := tempname.New()
	dead := strings.Replace(own, fmt.Sprint("-", os.Getpid(), "-"), fmt.Sprint("-", ended.Process.Pid, "-"), 1)
	elsewhere := func(letter string) string { return ".verbena-0123456789abcdef-1-" + strings.Repeat(letter, 26) }
	server, want := nfstest.New(), files{"a": "new", "b": "piped"}
	for name, age := range map[string]time.Duration{own: 2 * time.Hour, dead: 0, elsewhere("A"): time.Minute, elsewhere("B"): 2 * time.Hour, ".verbena-notes": 2 * time.Hour} {
		file := nfstest.File("")
		file.Changed, server.Root.Entries = time.Now().Add(-age), append(server.Root.Entries, file.Named(name))
		if name != dead && name != elsewhere("B") {
			want[name] = ""
		}
	}
	s := newStage(t, server, files{"a": "new", "dir/" + dead: "", "dir/" + own: "", "dir/" + elsewhere("A"): ""})
	s.prints([]string{"@/a", "removed @/" + dead}, "--dry-run", "a", "@/")

	// A copy that waits for its pipe keeps its file.
	r, w := io.Pipe()
	piping, done := *s, make(chan struct{})
	piping.stdin = r
	go func() { defer close(done); piping.succeeds("-", "@/b") }()
	must.Value(io.WriteString(w, large))
	s.succeeds("a", "@/")
	s.check(w.Close())
	<-done
	want["b"] = large
	s.wantRemote(want)

	s.succeeds("@/a", "dir")
	s.wantLocal(files{"a": "new", "dir/": "", "dir/a": "new", "dir/" + own: "", "dir/" + elsewhere("A"): ""})
}
