package main

import (
	"context"
	"math"
	"net"
	"path"
	"syscall"

	"github.com/go-git/go-billy/v5"
	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"
)

// keptListings is how many folders can be in the middle of a listing before one
// must be read again.
const keptListings = 64

// export is what go-nfs asks of its user: one folder, and handles for its files.
type export struct {
	nfs.CachingHandler // of listings
	files              *folder
}

func newExport(files *folder) nfs.Handler {
	return &export{helpers.NewCachingHandler(nil, keptListings).(nfs.CachingHandler), files}
}

func (e *export) Mount(_ context.Context, _ net.Conn, request nfs.MountRequest) (nfs.MountStatus, billy.Filesystem, []nfs.AuthFlavor) {
	if path.Join("/", string(request.Dirpath)) != "/" {
		return nfs.MountStatusErrNoEnt, e.files, nil
	}
	return nfs.MountStatusOk, e.files, []nfs.AuthFlavor{nfs.AuthFlavorUnix, nfs.AuthFlavorNull}
}

func (e *export) Change(billy.Filesystem) billy.Change { return e.files }

func (e *export) FSStat(_ context.Context, _ billy.Filesystem, stat *nfs.FSStat) error {
	dir, err := e.files.openDir(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	var s syscall.Statfs_t
	if err := syscall.Fstatfs(int(dir.Fd()), &s); err != nil {
		return err
	}
	block := uint64(s.Bsize)
	stat.TotalSize, stat.FreeSize, stat.AvailableSize = s.Blocks*block, s.Bfree*block, s.Bavail*block
	stat.TotalFiles, stat.FreeFiles, stat.AvailableFiles = s.Files, s.Ffree, s.Ffree
	return nil
}

func (e *export) ToHandle(_ billy.Filesystem, names []string) []byte {
	return e.files.handles.of(e.files.Join(names...))
}

func (e *export) FromHandle(handle []byte) (billy.Filesystem, []string, error) {
	names, err := e.files.handles.resolve(handle)
	return e.files, names, err
}

// InvalidateHandle has nothing to do: the folder tells the handles of each
// removal and rename itself, so that a renamed file stays open.
func (e *export) InvalidateHandle(billy.Filesystem, []byte) error { return nil }

func (e *export) HandleLimit() int { return math.MaxInt32 }
