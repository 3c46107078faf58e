package copier

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/transport/hostport"
)

const urlForm = "nfs://HOST[:PORT]/PATH"

var (
	schemeForm = regexp.MustCompile(`^\s*([A-Za-z][A-Za-z0-9+.-]*)://`)
	// mountForm is HOST:/PATH, as mount and scp take it. One letter is a drive.
	mountForm = regexp.MustCompile(`^([^/]{2,}):(/.*)$`)
	// scpForm is [USER@]HOST:PATH, which is also a possible name of a file.
	scpForm = regexp.MustCompile(`^(?:[^/@]*@)?([^/]{2,}):(.*)$`)
)

// Location is one side of a copy.
type Location struct {
	text    string // as typed
	address string // of the server; empty on this machine
	path    string
}

// ParseSources reads arguments that are each nfs://HOST[:PORT]/PATH, a local path or "-".
func ParseSources(texts []string) (sources []Location, err error) {
	for _, text := range texts {
		source, err := parseLocation(text)
		if err != nil {
			return nil, err
		}
		if source.isStream() && len(texts) > 1 {
			return nil, errors.New("standard input has no name, so it cannot be one of several sources")
		}
		sources = append(sources, source)
	}
	return sources, nil
}

// ParseDest reads the argument that follows the sources.
func ParseDest(text string, sources []Location) (Location, error) {
	dest, err := parseLocation(text)
	switch {
	case err != nil:
	case dest.isStream() && len(sources) > 1:
		err = errors.New("standard output takes only one source")
	case dest.address == "" && !slices.ContainsFunc(sources, func(l Location) bool { return l.address != "" }):
		// With no server on either side, a copy that was meant for one would stay here.
		if parts := scpForm.FindStringSubmatch(text); parts != nil {
			err = ambiguous(text, "nfs://"+parts[1]+"/"+parts[2])
		}
	}
	return dest, err
}

func ambiguous(text, url string) error {
	return fmt.Errorf("%q is ambiguous: write %s for a server, or ./%s for a local path", text, url, text)
}

func parseLocation(text string) (Location, error) {
	scheme := schemeForm.FindStringSubmatch(text)
	switch {
	case text == "":
		return Location{}, errors.New("a name is empty")
	case scheme == nil:
		if parts := mountForm.FindStringSubmatch(text); parts != nil {
			url := "nfs://" + parts[1] + parts[2]
			if strings.EqualFold(parts[1], "nfs") {
				url = urlForm
			}
			return Location{}, ambiguous(text, url)
		}
		return Location{text: text, path: text}, nil
	case !strings.EqualFold(scheme[1], "nfs"):
		return Location{}, fmt.Errorf("%q is neither %s nor a local path", text, urlForm)
	}
	address, name, _ := strings.Cut(text[len(scheme[0]):], "/")
	switch host, _, err := hostport.Split(address, 0); {
	case err != nil:
		return Location{}, err
	case host == "":
		return Location{}, fmt.Errorf("%q names no host: write %s", text, urlForm)
	case strings.Contains(host, "@"):
		return Location{}, fmt.Errorf("%q names a user, but NFS sends your own user ID: write %s", text, urlForm)
	}
	if name = path.Clean("/" + name)[1:]; name == "" {
		name = "."
	}
	return Location{text: text, address: address, path: name}, nil
}

func (l Location) isStream() bool { return l.text == "-" }

// wantsDirectory tells whether the name was typed as only a directory's can be.
func (l Location) wantsDirectory() bool {
	return os.IsPathSeparator(l.text[len(l.text)-1]) || l.base() == "."
}

// base is the name that the source gets in a directory. As with cp, it is "." for
// DIR/. and for a root, whose contents go straight there.
func (l Location) base() string {
	name := filepath.Base(l.text)
	if l.address != "" {
		name = path.Base(l.text)
	}
	if name == ".." || l.path == "." || os.IsPathSeparator(name[0]) {
		return "."
	}
	return name
}
