package main

import (
	"crypto/rand"
	"errors"
	"path"
	"slices"
	"strings"
	"sync"
)

var errStale = errors.New("the handle is of a removed file, or of an earlier run")

type handle [16]byte

// handles gives each path a random handle, which lasts until the path is removed
// and follows it through renames. It is safe for concurrent use.
type handles struct {
	mu    sync.Mutex
	root  *node
	nodes map[handle]*node
}

type node struct {
	handle   handle
	parent   *node
	name     string
	children map[string]*node
}

func newHandles() *handles {
	h := &handles{nodes: map[handle]*node{}}
	h.root = h.newNode()
	return h
}

func (h *handles) newNode() *node {
	n := new(node)
	_, _ = rand.Read(n.handle[:]) // never fails
	h.nodes[n.handle] = n
	return n
}

func (n *node) adopt(child *node, name string) {
	if n.children == nil {
		n.children = map[string]*node{}
	}
	n.children[name], child.parent, child.name = child, n, name
}

// find returns the node of a clean path. Unless it may add one, that can be nil.
func (h *handles) find(name string, add bool) *node {
	n := h.root
	if name == "." {
		return n
	}
	for part := range strings.SplitSeq(name, "/") {
		if n.children[part] == nil && add {
			n.adopt(h.newNode(), strings.Clone(part))
		}
		if n = n.children[part]; n == nil {
			break
		}
	}
	return n
}

func (h *handles) of(name string) []byte {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.find(name, true).handle[:])
}

func (h *handles) resolve(bytes []byte) (names []string, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(bytes) != len(handle{}) || h.nodes[handle(bytes)] == nil {
		return nil, errStale
	}
	for n := h.nodes[handle(bytes)]; n != h.root; n = n.parent {
		names = append(names, n.name)
	}
	slices.Reverse(names)
	// With no room to spare, go-nfs's appends to it cannot overwrite each other.
	return slices.Clip(names), nil
}

func (h *handles) remove(name string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.forget(h.find(name, false))
}

func (h *handles) forget(n *node) {
	if n == nil || n == h.root {
		return
	}
	for _, child := range n.children {
		h.forget(child)
	}
	delete(n.parent.children, n.name)
	delete(h.nodes, n.handle)
}

func (h *handles) rename(from, to string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	// Through a symbolic link, a path can seem to move into or over itself.
	if from == to || from == "." || to == "." || strings.HasPrefix(to, from+"/") {
		return
	}
	moved := h.find(from, true)
	delete(moved.parent.children, moved.name)
	h.forget(h.find(to, false))
	h.find(path.Dir(to), true).adopt(moved, path.Base(to))
}
