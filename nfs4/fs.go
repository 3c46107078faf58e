package nfs4

import (
	"context"
	"io/fs"
	"path"
)

// FS is a directory on a server and all below it. Names are as in package io/fs,
// but need not be UTF-8. Symbolic links are followed, except for absolute ones and
// those that lead above the directory. Permissions are set as given, with no
// umask. It is safe for concurrent use, and needs no closing.
type FS struct {
	client *Client
	ctx    context.Context // kept because the methods of io/fs take none
	root   handle
}

var _ interface {
	fs.StatFS
	fs.ReadDirFS
	fs.ReadFileFS
	fs.ReadLinkFS
	fs.SubFS
} = (*FS)(nil)

// FS returns the root of the server's namespace. ctx bounds every call made
// through it, and through the files and directories that it opens.
func (c *Client) FS(ctx context.Context) *FS { return &FS{client: c, ctx: ctx, root: c.root} }

// WithContext returns the same directory under another context.
func (f *FS) WithContext(ctx context.Context) *FS {
	return &FS{client: f.client, ctx: ctx, root: f.root}
}

// Dir returns a directory as an FS of its own. It is looked up only once, and
// stays the same directory if it is renamed.
func (f *FS) Dir(name string) (*FS, error) {
	h, info, err := f.find(name, follow, lookupMask)
	if err == nil && !info.IsDir() {
		err = StatusNotDir
	}
	if err != nil {
		return nil, pathError("open", name, err)
	}
	return &FS{client: f.client, ctx: f.ctx, root: h}, nil
}

// Sub is [FS.Dir], for [fs.Sub].
func (f *FS) Sub(name string) (fs.FS, error) {
	dir, err := f.Dir(name)
	if err != nil {
		return nil, err
	}
	return dir, nil
}

// Stat describes a file.
func (f *FS) Stat(name string) (fs.FileInfo, error) { return f.stat("stat", name, follow) }

// Lstat describes a file, or a symbolic link itself.
func (f *FS) Lstat(name string) (fs.FileInfo, error) { return f.stat("lstat", name, noFollow) }

func (f *FS) stat(op, name string, rule linkRule) (fs.FileInfo, error) {
	_, info, err := f.find(name, rule, statMask)
	if err != nil {
		return nil, pathError(op, name, err)
	}
	info.name = path.Base(name)
	return &info, nil
}

func (f *FS) find(name string, rule linkRule, mask attrMask) (h handle, info attributes, err error) {
	err = f.at(name, rule, func(dir place, base string) (err error) {
		h, info, err = f.describe(dir.child(base), mask)
		if err == nil && rule == follow && info.Type() == fs.ModeSymlink {
			return StatusSymlink
		}
		return err
	})
	return h, info, err
}

func (f *FS) lookup(p place) (handle, attributes, error) { return f.describe(p, lookupMask) }

func (f *FS) describe(p place, mask attrMask) (h handle, info attributes, err error) {
	err = f.client.do(f.ctx, repeatable, func(q *compound) { q.lookup(p, mask) }, func(q *compound) { h, info = q.lookupResult(p) })
	return h, info, err
}

func (c *compound) lookup(p place, mask attrMask) {
	c.walk(p)
	c.op(opGetFH)
	c.getAttr(mask)
}

func (c *compound) lookupResult(p place) (handle, attributes) {
	c.walkResult(p)
	return c.getFHResult(), c.statResult()
}

// ReadLink returns the target of a symbolic link.
func (f *FS) ReadLink(name string) (target string, err error) {
	err = f.at(name, noFollow, func(dir place, base string) (err error) {
		target, err = f.readLink(dir.child(base))
		return err
	})
	if refused(err, StatusWrongType) {
		err = fs.ErrInvalid
	}
	return target, pathError("readlink", name, err)
}

func (f *FS) readLink(p place) (target string, err error) {
	err = f.client.do(f.ctx, repeatable, func(q *compound) {
		q.walk(p)
		q.readLink()
	}, func(q *compound) {
		q.walkResult(p)
		target = q.readLinkResult()
	})
	return target, err
}
