//go:build linux

package nfs4_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// onNFSD returns a new directory of the kernel's server, and its path there.
func onNFSD(t *testing.T) (*nfs4.FS, string) {
	server := rdmatest.NFS(t)
	dir := must.Value(os.MkdirTemp(server.Dir, "tree"))
	t.Cleanup(func() { must.OK(t, os.RemoveAll(dir)) })
	return must.Value(dial(t, server.Device.Addr.String(), nil).FS(t.Context()).Dir(filepath.Base(dir))), dir
}

func TestTimesOwnersAndLinks(t *testing.T) {
	files, dir := onNFSD(t)
	accessed, modified := time.Unix(-1000, 5), time.Unix(5_000_000_000, 999_999_999)
	must.OK(t, errors.Join(files.WriteFile("a", []byte("x"), 0o644), files.Symlink("a", "link"), files.Link("a", "b"), files.Link("link", "link2")))
	must.OK(t, errors.Join(files.Chtimes("link", accessed, time.Time{}), files.Chtimes("a", time.Time{}, modified), files.Chtimes("a", time.Time{}, time.Time{})))
	must.OK(t, errors.Join(files.Chown("link", 4600, -1), files.Chown("b", -1, 4700)))
	info := must.Value(files.Stat("b"))
	inode, local := info.Sys().(nfs4.Inode), must.Value(os.Stat(dir+"/a")).Sys().(*syscall.Stat_t)
	if inode.Owner != "4600" || inode.Group != "4700" || inode.Links != 2 || inode.Used != 512*local.Blocks || local.Uid != 4600 ||
		!inode.Accessed.Equal(accessed) || !info.ModTime().Equal(modified) || !inode.Changed.Equal(time.Unix(local.Ctim.Unix())) {
		t.Errorf("it is %v, %+v; on the server %+v", info, inode, local)
	}
	must.OK(t, files.CopyAttributes("link", nfs4.Attributes{Owner: "4601", Modified: accessed}))
	if info := must.Value(files.Lstat("link2")); info.Sys().(nfs4.Inode).Owner != "4601" || !info.ModTime().Equal(accessed) {
		t.Errorf("the link is %v, %+v", info, info.Sys())
	}
	must.Match(t, files.Link("a", "b"), fs.ErrExist, nfs4.StatusExist)
	must.Match(t, files.Link("gone", "c"), fs.ErrNotExist, nfs4.StatusNoEnt)
}

func TestMkdirAllAndRemoveAll(t *testing.T) {
	files, dir := onNFSD(t)
	must.OK(t, errors.Join(files.MkdirAll("a/b/c", 0o750), files.MkdirAll("a/b", 0), files.MkdirAll(".", 0), files.MkdirAll("kept/inside", 0o755)))
	for i := range 1500 {
		must.OK(t, os.WriteFile(fmt.Sprint(dir, "/a/b/", i), nil, 0))
	}
	must.OK(t, errors.Join(files.Symlink("../kept", "a/link"), files.Symlink("a", "way")))
	must.Match(t, files.MkdirAll("a/b/7/x", 0o755), syscall.ENOTDIR)
	must.Match(t, files.RemoveAll("."), fs.ErrInvalid)
	must.OK(t, errors.Join(files.RemoveAll("way/b/c"), files.RemoveAll("way"), files.RemoveAll("a"), files.RemoveAll("gone/too")))
	if left := must.Value(filepath.Glob(dir + "/*/*")); len(left) != 1 || len(must.Value(os.ReadDir(dir))) != 1 {
		t.Errorf("%q is left", left)
	}
}

func TestRemoveAllGoesOnAndNamesWhatStays(t *testing.T) {
	dir := nfstest.Dir()
	for i := range 30 { // this server's listings skip entries after a removal
		dir.Entries = append(dir.Entries, nfstest.File("").Named(fmt.Sprint(i)))
	}
	server := nfstest.New(dir.Named("dir"), nfstest.Dir(nfstest.File("").Named("a"), nfstest.File("").Named("b")).Named("other"))
	server.Before = refuse(nfstest.Remove, 2, 2, nfstest.Access)
	files := connect(t, server)
	must.Explain(t, files.RemoveAll("other"), fs.ErrPermission, "remove other/")
	must.OK(t, files.RemoveAll("dir"))
	if left := server.Files(); len(left) != 2 {
		t.Errorf("%q is left", left)
	}
}
