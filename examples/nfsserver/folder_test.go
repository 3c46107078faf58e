package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/go-git/go-billy/v5"
	nfs "github.com/willscott/go-nfs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newFolder returns a served folder that has a file named secret beside it.
func newFolder(t *testing.T) (files *folder, dir, secret string) {
	outside := t.TempDir()
	dir, secret = filepath.Join(outside, "served"), filepath.Join(outside, "secret")
	check(t, os.Mkdir(dir, 0o755))
	check(t, os.WriteFile(secret, []byte("secret"), 0o600))
	files, err := openFolder(dir)
	check(t, err)
	t.Cleanup(func() { check(t, files.root.Close()) })
	return files, dir, secret
}

func closed(file billy.File, err error) error {
	if err != nil {
		return err
	}
	return file.Close()
}

func TestNoPathLeadsOutside(t *testing.T) {
	files, _, secret := newFolder(t)
	before, err := os.Stat(secret)
	check(t, err)
	check(t, closed(files.Create("mine")))
	check(t, files.Symlink("..", "up"))
	check(t, files.Symlink(filepath.Dir(secret), "absolute"))
	for _, names := range [][]string{{".."}, {"a/../.."}, {"up"}, {"absolute"}, {filepath.Dir(secret)}} {
		dir := files.Join(names...)
		old, fresh := files.Join(dir, "secret"), files.Join(dir, "fresh")
		_, stat := files.Stat(old)
		_, list := files.ReadDir(dir)
		for operation, err := range map[string]error{
			"stat": stat, "list": list, "open": closed(files.Open(old)), "create": closed(files.Create(fresh)),
			"mkdir": files.MkdirAll(fresh, 0o755), "symlink": files.Symlink("x", fresh), "chmod": files.Chmod(old, 0o777),
			"chown": files.Lchown(old, os.Getuid(), os.Getgid()), "chtimes": files.Chtimes(old, time.Unix(1, 0), time.Unix(1, 0)),
			"rename out": files.Rename("mine", fresh), "rename in": files.Rename(old, "taken"), "remove": files.Remove(old),
		} {
			if err == nil {
				t.Errorf("%s succeeded through %q", operation, names)
			}
		}
	}

	check(t, files.Symlink(secret, "link"))
	check(t, files.Chmod("link", 0o777))
	check(t, files.Chtimes("link", time.Unix(1, 0), time.Unix(1, 0)))
	if closed(files.Open("link")) == nil || closed(files.Create("link")) == nil {
		t.Error("a link was followed")
	}
	after, err := os.Stat(secret)
	check(t, err)
	if after.Mode() != before.Mode() || !after.ModTime().Equal(before.ModTime()) {
		t.Error("the file outside has changed")
	}
}

func TestAPipeIsNeitherOpenedNorListed(t *testing.T) {
	files, dir, _ := newFolder(t)
	check(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o666))
	if _, err := files.ReadDir("pipe"); err == nil || closed(files.Open("pipe")) == nil {
		t.Error("the pipe was opened")
	}
}

func TestCreateKeepsExistingData(t *testing.T) {
	files, dir, _ := newFolder(t)
	check(t, os.WriteFile(filepath.Join(dir, "file"), []byte("data"), 0o644))
	check(t, closed(files.Create("file")))
	if data, err := os.ReadFile(filepath.Join(dir, "file")); string(data) != "data" {
		t.Errorf("the file holds %q: %v", data, err)
	}
}

func TestHandlesFollowRenamesAndEndWithRemovals(t *testing.T) {
	files, _, _ := newFolder(t)
	export := newExport(files)
	wantPath := func(handle []byte, want string) {
		t.Helper()
		_, names, err := export.FromHandle(handle)
		if got := strings.Join(names, "/"); got != want || (want == "") != errors.Is(err, errStale) {
			t.Fatalf("the handle leads to %q (%v); want %q", got, err, want)
		}
	}
	check(t, files.MkdirAll("old", 0o755))
	check(t, closed(files.Create("old/a")))
	check(t, closed(files.Create("old/b")))
	a, b := export.ToHandle(files, []string{"old", "a"}), export.ToHandle(files, []string{"old", "b"})
	check(t, files.Rename("old", "new"))
	wantPath(a, "new/a")
	check(t, files.Rename("new/a", "new/b"))
	wantPath(a, "new/b")
	wantPath(b, "")
	check(t, files.Remove("new/b"))
	check(t, files.Remove("new"))
	for _, stale := range [][]byte{a, nil, a[:15], append(a, 0)} {
		wantPath(stale, "")
	}
	if left := len(files.handles.nodes); left != 1 {
		t.Errorf("%d handles are left; want only the root's", left)
	}
}

func TestOnlyTheRootCanBeMounted(t *testing.T) {
	files, _, _ := newFolder(t)
	for path, want := range map[string]bool{"/": true, "": true, "//": true, "/sub": false} {
		if status, _, _ := newExport(files).Mount(t.Context(), nil, nfs.MountRequest{Dirpath: []byte(path)}); (status == nfs.MountStatusOk) != want {
			t.Errorf("mounting %q gave status %d", path, status)
		}
	}
}

func TestAMissingFolderIsNamed(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	if err := run(t.Context(), "127.0.0.1", missing, os.Stdout); !errors.Is(err, os.ErrNotExist) || !strings.Contains(err.Error(), missing) {
		t.Errorf("the error is %v", err)
	}
}
