package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
)

// onFirst makes act run before the first operation of a kind, with its status.
func onFirst(server *nfstest.Server, op uint32, act func() uint32) {
	server.Before = func(got uint32, n int) uint32 {
		if got == op && n == 1 {
			return act()
		}
		return 0
	}
}

func TestHostileNamesStayInside(t *testing.T) {
	outside := t.TempDir()
	payload := func() *nfstest.Node { return nfstest.Dir(nfstest.File("planted").Named("planted")) }
	for name, test := range map[string]struct {
		entries []nfstest.Entry
		want    files // below dest/tree
		message string
	}{
		"parent":   {[]nfstest.Entry{nfstest.File("planted").Named("../../planted")}, nil, "impossible name"},
		"absolute": {[]nfstest.Entry{nfstest.File("planted").Named(outside + "/planted")}, nil, "impossible name"},
		"dots":     {[]nfstest.Entry{payload().Named(".."), payload().Named(".")}, files{"": ""}, ""},
		"link, then a directory of its name": {
			[]nfstest.Entry{nfstest.Link(outside).Named("x"), payload().Named("x")}, files{"": "", "x": outside}, "",
		},
		"terminal codes": {[]nfstest.Entry{nfstest.Pipe().Named("\x1b]0;x\a")}, files{"": ""}, `@/tree/\x1b]0;x\a: is a device`},
	} {
		t.Run(name, func(t *testing.T) {
			s, want := newStage(t, nfstest.New(nfstest.Dir(test.entries...).Named("tree")), files{"dest/": ""}), files{"dest/": ""}
			if test.message == "" {
				s.succeeds("-r", "@/tree", "dest")
			} else {
				s.fails(test.message, "-r", "@/tree", "dest")
			}
			for path, content := range test.want {
				want["dest/tree/"+path] = content
			}
			s.wantLocal(want)
		})
	}
	t.Run("links left by an earlier copy", func(t *testing.T) {
		victim := filepath.Join(outside, "planted")
		tree := nfstest.Dir(nfstest.Link(outside).Named("dir"), nfstest.Link(victim).Named("file"), nfstest.Link(victim).Named("single"))
		s := newStage(t, nfstest.New(tree.Named("tree")), nil)
		s.succeeds("-r", "@/tree", ".")
		s.server.Locked(func() {
			tree.Entries = []nfstest.Entry{payload().Named("dir"), nfstest.File("new").Named("file"), nfstest.File("new").Named("single")}
		})
		s.succeeds("@/tree/single", "tree")
		s.fails("tree/dir: is not a directory", "-r", "@/tree/dir", "tree")
		s.fails("tree/dir: is not a directory", "-r", "@/tree", ".")
		s.wantLocal(files{"tree/": "", "tree/dir": outside, "tree/file": "new", "tree/single": "new"})
	})
	if planted, err := os.ReadDir(outside); err != nil || len(planted) > 0 {
		t.Errorf("outside the destination: %v, %v", planted, err)
	}
}

func TestAnEndlessTreeEnds(t *testing.T) {
	loop := nfstest.Dir()
	loop.Entries = []nfstest.Entry{loop.Named("d")}
	newStage(t, nfstest.New(loop.Named("tree")), nil).fails("directories deep", "-r", "@/tree", ".")
}

func TestATreeGoesOnPastADeniedFileButNotAFullDisk(t *testing.T) {
	local := files{}
	for i := range 100 {
		local[fmt.Sprint("src/", i)] = "data"
	}
	server := nfstest.New()
	onFirst(server, nfstest.Open, func() uint32 { return nfstest.Access })
	newStage(t, server, local).fails("permission denied by the server (NFS4ERR_ACCESS)\nnfscp: 1 of the entries", "-r", "src", "@/")
	if n := len(server.Files()); n != 1+99 {
		t.Errorf("the server has %d names", n)
	}

	server = nfstest.New()
	server.Before = func(op uint32, _ int) uint32 { return map[uint32]uint32{nfstest.Write: nfstest.NoSpace}[op] }
	s := newStage(t, server, local)
	s.fails("no space left", "-r", "src", "@/")
	if s.wantRemote(files{"src/": ""}); server.Count(nfstest.Open) == 100 {
		t.Error("the copy went on")
	}
}

func TestAFailedDownloadLeavesTheOldFile(t *testing.T) {
	server := nfstest.New(nfstest.File(large).Named("file"))
	server.Before = func(op uint32, n int) uint32 {
		if op == nfstest.Read && n > 10 {
			return nfstest.IO
		}
		return 0
	}
	s := newStage(t, server, files{"file": "old"})
	s.fails("@/file: input/output error on the server", "@/file", "file")
	s.wantLocal(files{"file": "old"})
}

// The files of a directory that is removed are stale, rather than missing.
func TestATreeGoesOnPastWhatHasVanished(t *testing.T) {
	const stale = 70
	server := nfstest.New(nfstest.Dir(nfstest.File("data").Named("a"), nfstest.File("data").Named("b")).Named("tree"))
	onFirst(server, nfstest.Read, func() uint32 { return stale })
	newStage(t, server, nil).fails("(NFS4ERR_STALE)\nnfscp: 1 of the entries", "-r", "@/tree", ".")
}

func TestAFileThatChangesOnceIsCopiedAgain(t *testing.T) {
	file := nfstest.File(large)
	server := nfstest.New(file.Named("file"))
	onFirst(server, nfstest.Open, func() uint32 {
		server.Locked(func() { file.Data = file.Data[:50001] })
		return 0
	})
	s := newStage(t, server, nil)
	s.succeeds("@/file", ".")
	s.wantLocal(files{"file": large[:50001]})
}

func TestAFileThatKeepsChangingReplacesNothing(t *testing.T) {
	remote := nfstest.File(large)
	server := nfstest.New(remote.Named("source"), nfstest.File("good").Named("file"))
	server.Before = func(op uint32, _ int) uint32 {
		if op == nfstest.Open {
			server.Locked(func() { remote.Data[0]++ })
			if err := os.Truncate("source", must.Value(os.Stat("source")).Size()-1); err != nil {
				t.Error(err)
			}
		}
		return 0
	}
	s := newStage(t, server, files{"source": large + large, "file": "good"})
	for _, args := range [][]string{{"source", "@/file"}, {"@/source", "file"}, {"@/source", "@/file"}, {"@/source", "-"}, {"source", "@/new"}, {"@/source", "new"}} {
		s.fails("source: the file changed while it was read", args...)
	}
	stdin := must.Value(os.Open("source"))
	defer stdin.Close()
	s.stdin = stdin
	s.fails("standard input: the file changed", "-", "@/file")
	s.wantRemote(files{"source": large, "file": "good"})
	if local := must.Value(os.ReadFile("file")); string(local) != "good" || len(must.Value(os.ReadDir("."))) != 2 {
		t.Errorf("the local file holds %.20q, or is not alone", local)
	}
}

// The other copy makes each name just after this one has found it missing.
func TestTwoCopiesOfATreeRace(t *testing.T) {
	server := nfstest.New()
	onFirst(server, nfstest.Create, func() uint32 {
		server.Locked(func() { server.Root.Entries = []nfstest.Entry{nfstest.Dir().Named("src")} })
		return 0
	})
	s := newStage(t, server, files{"src/dir/file": "data"})
	s.check(os.Symlink("dir", "src/link"))
	s.succeeds("-r", "src", "@/")
	s.wantRemote(files{"src/": "", "src/dir/": "", "src/dir/file": "data", "src/link": "dir"})

	server = nfstest.New()
	server.After = func(op uint32, _ int) {
		if made := server.Find("twin"); op == nfstest.Create && made != nil {
			server.Locked(func() {
				if len(made.Entries) == 0 {
					made.Entries = []nfstest.Entry{nfstest.Dir().Named("dir"), nfstest.Link("old").Named("link")}
				}
			})
		}
	}
	s.url = "nfs://" + server.Listen(t)
	s.succeeds("-r", "src", "@/twin")
	if got := server.Files(); got["twin/dir/file"] != "data" || got["twin/link"] != "dir" {
		t.Errorf("the server has %q", got)
	}
}

func TestATreeGoesOnPastAReferral(t *testing.T) {
	s := newStage(t, nfstest.New(nfstest.Dir(nfstest.Referral().Named("away"), nfstest.File("data").Named("file")).Named("tree")), nil)
	s.fails("@/tree/away: is a referral to another server", "-r", "@/tree", ".")
	s.wantLocal(files{"tree/": "", "tree/file": "data"})
}

func TestAClosedOutputIsAnErrorAndEndsTheSession(t *testing.T) {
	s := newStage(t, nfstest.New(nfstest.File(large).Named("file")), nil)
	r, w, err := os.Pipe()
	s.check(errors.Join(err, r.Close()))
	defer w.Close()
	cmd := newCommand()
	cmd.SetArgs([]string{"--tcp", "--reserved-port=false", s.url + "/file", "-"})
	cmd.SetOut(w)
	if err := cmd.ExecuteContext(s.ctx); err == nil || err.Error() != "standard output: broken pipe" || s.server.Held() != 0 {
		t.Errorf("got %v, with %d things left on the server", err, s.server.Held())
	}
}

func TestARestartBeforeTheCommit(t *testing.T) {
	for _, source := range []string{"file", "@/source", "-"} {
		server := nfstest.New(nfstest.File("old").Named("file"), nfstest.File(large).Named("source"))
		onFirst(server, nfstest.Commit, func() uint32 { server.Restart(); return 0 })
		s := newStage(t, server, files{"file": large})
		s.stdin = strings.NewReader(large)
		s.succeeds(source, "@/file")
		s.wantRemote(files{"file": large, "source": large})
	}
}

func TestATreeSurvivesARestartAtEachCall(t *testing.T) {
	for struck, position := true, int32(5); struck; position++ {
		var calls atomic.Int32
		server := nfstest.New()
		server.After = func(uint32, int) {
			if calls.Add(1) == position {
				server.Restart()
			}
		}
		want := files{"src/": "", "src/dir/": "", "src/dir/small": "small", "src/large": large[:40000]}
		s := newStage(t, server, want)
		s.check(os.Symlink("large", "src/link"))
		want["src/link"] = "large"
		s.succeeds("-r", "src", "@/")
		s.wantRemote(want)
		struck = calls.Load() >= position
	}
}

func TestInterruption(t *testing.T) {
	stalled, feeder := io.Pipe()
	defer feeder.Close()
	for name, test := range map[string]struct {
		op   uint32
		args []string
	}{
		"upload":        {nfstest.Write, []string{"large", "@/file"}},
		"download":      {nfstest.Open, []string{"@/large", "file"}},
		"tree":          {nfstest.Open, []string{"-r", "@/dir/.", "."}},
		"stalled input": {nfstest.Write, []string{"-", "@/file"}},
	} {
		t.Run(name, func(t *testing.T) {
			server := nfstest.New(nfstest.File("old").Named("file"), nfstest.File(large).Named("large"), nfstest.Dir(nfstest.File(large).Named("file")).Named("dir"))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			onFirst(server, test.op, func() uint32 { cancel(); return 0 })
			local, remote := files{"file": "old", "large": large}, server.Files()
			s := newStage(t, server, local)
			s.ctx, s.stdin = ctx, io.MultiReader(strings.NewReader(large[:40000]), stalled)
			s.fails("nfscp: interrupted", test.args...)
			s.wantLocal(local)
			s.wantRemote(remote)
		})
	}
}

func TestASilentOrAbsentServer(t *testing.T) {
	for _, op := range []uint32{nfstest.ExchangeID, nfstest.Read} {
		server, release := nfstest.New(nfstest.File(large).Named("file")), make(chan struct{})
		server.Before = func(uint32, int) uint32 {
			if server.Count(op) > 0 {
				<-release
			}
			return 0
		}
		s := newStage(t, server, nil)
		s.fails("answer", "--timeout=300ms", "@/file", "file")
		s.wantLocal(files{})
		close(release)
	}
	s := newStage(t, nfstest.New(), nil)
	t.Run("closed", func(t *testing.T) { s.url = "nfs://" + nfstest.New().Listen(t) })
	s.fails("check that an NFS server listens", "@/file", "file")
}
