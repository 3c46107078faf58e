package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
)

func TestFiles(t *testing.T) {
	s := newStage(t, nfstest.New(nfstest.Dir().Named("dir"), nfstest.Link("dir/real").Named("link")), files{"large": large, "100% a#b?": "odd", "back/": ""})
	s.succeeds("large", "@/dir")
	s.succeeds("100% a#b?", "@")
	s.succeeds("100% a#b?", " "+strings.ToUpper(s.url)+"//dir/../renamed")
	s.succeeds("@/dir/large", "@/twin")
	s.stdin = strings.NewReader(large)
	s.succeeds("-", "@/dir/real")
	s.succeeds("@/renamed", "@/link")
	s.wantRemote(files{"dir/": "", "dir/large": large, "100% a#b?": "odd", "renamed": "odd", "twin": large, "dir/real": "odd", "link": "dir/real"})

	s.check(os.Symlink("large", "link"))
	s.succeeds("@/twin", "back/")
	s.succeeds("@/100% a#b?", "back")
	s.succeeds("@/link", "link")
	s.wantLocal(files{"large": "odd", "link": "large", "100% a#b?": "odd", "back/": "", "back/twin": large, "back/100% a#b?": "odd"})
	if s.succeeds("@/twin", "-") != large {
		t.Error("standard output differs")
	}
	if held := s.server.Held(); held != 0 {
		t.Errorf("%d things are left on the server", held)
	}
}

func TestADeviceIsWrittenAndNotReplaced(t *testing.T) {
	s := newStage(t, nfstest.New(nfstest.File(large).Named("file")), nil)
	r, w, err := os.Pipe()
	s.check(err)
	defer r.Close()
	defer w.Close()
	got := make(chan int64)
	go func() {
		n, _ := io.CopyN(io.Discard, r, int64(len(large)))
		got <- n
	}()
	s.succeeds("@/file", fmt.Sprint("/dev/fd/", w.Fd()))
	if n := <-got; n != int64(len(large)) {
		t.Errorf("%d bytes came through the pipe", n)
	}
	s.succeeds(os.DevNull, "@/file")
	s.wantRemote(files{"file": ""})
}

func TestTrees(t *testing.T) {
	tree := files{"empty/": "", "a/": "", "a/b/": "", "a/b/large": large, "a/zero": "", "a/caf\xe9 文": "x"}
	under := func(prefixes ...string) files {
		all := files{}
		for _, prefix := range prefixes {
			all[prefix], all[prefix+"link"] = "", "/no/where"
			for path, content := range tree {
				all[prefix+path] = content
			}
		}
		return all
	}
	for i := range 40 {
		tree[fmt.Sprint("a/", i, "/")], tree[fmt.Sprint("a/", i, "/file")] = "", fmt.Sprint(i)
	}
	s := newStage(t, nfstest.New(), under("src/"))
	s.check(errors.Join(os.Remove("src/link"), os.Symlink("/no/where", "src/link")))
	s.succeeds("-r", "src/", "@/")
	s.succeeds("-r", "src", "@/") // over the first copy
	s.succeeds("-r", "@/src", "@/new/")
	s.succeeds("-r", "src/.", "@/new")
	s.wantRemote(under("src/", "new/"))
	s.succeeds("-r", "@/new", "copy")
	s.succeeds("-r", "@/", ".")
	s.wantLocal(under("src/", "new/", "copy/"))
}

func TestPermissions(t *testing.T) {
	private, setuid, readOnly := nfstest.File("old"), nfstest.File("new"), nfstest.Dir(nfstest.File("").Named("inside"))
	private.Mode, setuid.Mode, readOnly.Mode = 0o600, 0o4777, 0o555
	s := newStage(t, nfstest.New(private.Named("private"), setuid.Named("setuid"), readOnly.Named("ro")), files{"shared": "old"})
	s.check(os.Chmod("shared", 0o666))
	s.succeeds("shared", "@/private")
	s.succeeds("shared", "@/new")
	s.succeeds("@/private", "shared")
	s.succeeds("@/setuid", ".")
	s.succeeds("-r", "@/ro", ".")
	defer os.Chmod("ro", 0o755) //nolint:errcheck // so that it can be removed
	for _, mode := range [][2]fs.FileMode{
		{fs.FileMode(s.server.Mode("private")), 0o600}, {fs.FileMode(s.server.Mode("new")), 0o666 &^ umask()},
		{s.localMode("shared"), 0o666}, {s.localMode("setuid"), 0o777 &^ umask()}, {s.localMode("ro"), fs.ModeDir | 0o555&^umask()},
	} {
		if mode[0] != mode[1] {
			t.Errorf("a mode is %v, want %v", mode[0], mode[1])
		}
	}
}

func TestMistakesAreNamedAndChangeNothing(t *testing.T) {
	local := files{"file": "local", "dir/": "", "dir/sub/": ""}
	s := newStage(t, nfstest.New(nfstest.File("remote").Named("file"), nfstest.Dir().Named("dir"), nfstest.Pipe().Named("pipe")), local)
	for want, args := range map[string][]string{
		"write nfs://storage/ for a server":  {"file", "storage:"},
		"write nfs://storage/backup for a":   {"-", "storage:backup"},
		"write nfs://storage/a/b for a":      {"-r", "dir", "me@storage:a/b"},
		"./file: is the source itself":       {"file", "."},
		"@/file: is the source itself":       {"@/file", "@/file"},
		"too few arguments":                  {"file"},
		"write nfs://127.0.0.1:0/export":     {"file", "127.0.0.1:0:/export"},
		"neither nfs://":                     {"file", "smb://127.0.0.1:0/share"},
		"names no host":                      {"file", "nfs://:0/export"},
		"the port must be":                   {"file", "nfs://127.0.0.1:nfs/export"},
		"your own user ID":                   {"file", "nfs://me@127.0.0.1:0/export"},
		"a name is empty":                    {"", "file"},
		"--depth must be":                    {"--depth=0", "file", "@/"},
		"--block must be":                    {"--block=1G", "file", "@/"},
		"is for RDMA":                        {"--tos=4", "file", "@/"},
		"none: no such file":                 {"none", "@/file"},
		"@/none: no such file":               {"@/none", "file"},
		`root, which has no "export"`:        {"file", "@/export/file"},
		`root, which has no "srv"`:           {"@/srv/file", "file"},
		"no %-escapes":                       {"@/a%20b", "file"},
		"@/none/: there is no such":          {"file", "@/none/"},
		"make the directory first":           {"@/file", "none/file"},
		"@/dir: is a directory; add -r":      {"@/dir", "new"},
		"cannot go to standard output":       {"-r", "@/dir", "-"},
		"standard input has no name":         {"-", "@/dir"},
		"@/file: is not a directory":         {"-r", "dir", "@/file"},
		"@/pipe: is a device":                {"@/pipe", "file"},
		"and was not replaced":               {"file", "@/pipe"},
		"@/dir: is the destination":          {"-r", "@/dir", "@/"},
		`\x1b[2J: no such file or directory`: {"@/\x1b[2J", "file"},
	} {
		s.fails(want, args...)
	}
	s.wantLocal(local)
	s.wantRemote(files{"file": "remote", "dir/": "", "pipe": ""})
	s.fails("cannot be copied into itself", "-r", "dir", "dir/sub")
}

func TestAColonIsOrdinaryWhereNoServerCanBeMeant(t *testing.T) {
	s := newStage(t, nfstest.New(nfstest.File("noon").Named("file")), nil)
	s.succeeds("@/file", "12:00.log")
	s.succeeds("12:00.log", "./12:01.log")
	s.succeeds("12:01.log", "@/")
	s.wantLocal(files{"12:00.log": "noon", "12:01.log": "noon"})
}

// The file is empty, since any other would grow until the disk is full.
func TestAFileIsNotAppendedToItself(t *testing.T) {
	s := newStage(t, nfstest.New(), files{"file": ""})
	out, err := os.OpenFile("file", os.O_WRONLY|os.O_APPEND, 0)
	s.check(err)
	defer out.Close()
	cmd := newCommand()
	cmd.SetArgs([]string{"file", "-"})
	cmd.SetOut(out)
	if err := cmd.ExecuteContext(s.ctx); err == nil || !strings.Contains(err.Error(), "standard output: is the source itself") {
		t.Errorf("got %v", err)
	}
}

func TestHelpVersionAndCompletion(t *testing.T) {
	s := newStage(t, nfstest.New(), nil)
	for want, arg := range map[string]string{"SOURCE... DEST": "--help", " go1.": "--version", "#compdef nfscp": "--completion=zsh"} {
		if got := s.succeeds(arg); !strings.Contains(got, want) {
			t.Errorf("%s printed %q", arg, got)
		}
	}
}

func TestNoCommandLineThatNamesACopySucceedsWithoutIt(t *testing.T) {
	s := newStage(t, nfstest.New(), files{"tree/\x1b[2J": "data"})
	for _, flag := range []string{"-h", "--help", "--version", "--completion=bash"} {
		if status, _, stderr := s.run("-r", flag, "tree", "@/"); status != 2 || !strings.Contains(stderr, "nothing was copied") {
			t.Errorf("%s: status %d and %q", flag, status, stderr)
		}
	}
	s.wantRemote(files{})
	if got := s.succeeds("-rv", "tree", "@/"); got != s.url+`/tree/\x1b[2J`+"\n" {
		t.Errorf("-v printed %q", got)
	}
	if got := s.succeeds("-v", "@/tree/\x1b[2J", "-"); got != "data" {
		t.Errorf("standard output has %q", got)
	}
}

func TestAnotherUsersFileIsReplacedOnlyByForce(t *testing.T) {
	for _, source := range []string{"file", "-"} {
		theirs := nfstest.File("old")
		theirs.Owner, theirs.Mode = "1001", 0o666
		s := newStage(t, nfstest.New(theirs.Named("file")), files{"file": large})
		s.stdin = strings.NewReader(large)
		s.fails(`@/file: replacing the file would change who can use it: it belongs to "1001"; add -f`, source, "@/file")
		s.wantRemote(files{"file": "old"})
		s.stdin = strings.NewReader(large)
		s.succeeds("-f", source, "@/file")
		if s.wantRemote(files{"file": large}); s.server.Mode("file") != 0o600 {
			t.Errorf("the mode is %#o", s.server.Mode("file"))
		}
	}
}

func TestProgressOnATerminal(t *testing.T) {
	var out strings.Builder
	screen := &screen{out: &out, terminal: true}
	screen.Begin(2000)
	screen.Moved(1000)
	screen.Moved(1000)
	screen.Copied("file", 0)
	if screen.end(nil); !strings.Contains(out.String(), "50%") || !strings.Contains(out.String(), "1 file, 2.0 kB in ") {
		t.Errorf("the screen shows %q", out.String())
	}
}
